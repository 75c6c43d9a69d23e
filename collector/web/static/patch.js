// Patches a DOM tree to match another. Charts, open panels, typed text and the focus are preserved.
"use strict";

// A form stays with its mode or event, because their elements have ids. The classes of a chart and of a
// data-local element change in the browser, so they are not part of the key.
function getNodeKey(node) {
  if (node.dataset?.chart) return "chart";
  return node.id || `${node.nodeName} ${node.hasAttribute?.("data-local") || node.className}`;
}

function patchNode(node, source) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== source.nodeValue) node.nodeValue = source.nodeValue;
  } else if (node.dataset.chart) {
    node.dataset.chart = source.dataset.chart;
  } else if (!node.hasAttribute("data-local")) {
    patchAttributes(node, source);
    patchChildren(node, source);
  }
  return node;
}

function patchAttributes(element, source) {
  for (const name of element.getAttributeNames()) {
    if (!source.hasAttribute(name) && name !== "open") element.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  }
}

function patchChildren(element, source) {
  const unmatched = Map.groupBy([...element.childNodes].reverse(), getNodeKey);
  const children = [...source.childNodes].map((child) => {
    const match = unmatched.get(getNodeKey(child))?.pop();
    return match ? patchNode(match, child) : child;
  });
  for (const nodes of unmatched.values()) nodes.forEach((node) => node.remove());
  // Moving an element blurs it, so the focused child stays and the others move around it.
  let previous = null;
  for (const child of children) {
    const next = previous ? previous.nextSibling : element.firstChild;
    if (child !== next && !child.contains(document.activeElement)) element.insertBefore(child, next);
    previous = child;
  }
}
