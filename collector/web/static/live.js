// Polls the page for updates, and submits forms to the JSON API.
"use strict";

const POLL_MS = 4000;
const LOADING_POLL_MS = 700;
const REQUEST_TIMEOUT_MS = 30_000;
const main = document.querySelector("main");
const notice = document.getElementById("notice");
const submittingForms = new WeakSet();
let refreshCount = 0;

const fetchPath = (path, options) => fetch(location.origin + path, { ...options, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });

function loadPlotly() {
  const script = Object.assign(document.createElement("script"), { src: main.dataset.plotly });
  return new Promise((resolve, reject) => document.head.append(Object.assign(script, { onload: resolve, onerror: reject })));
}

async function refreshPage() {
  const refreshId = ++refreshCount;
  try {
    const response = await fetchPath(location.pathname + location.search, { headers: { Accept: "text/html" } });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (refreshId !== refreshCount) return; // An older response must not replace a newer one.
    const source = page.querySelector("main");
    localizeTimes(source);
    patchNode(main, source);
    document.title = page.title;
    notice.hidden = true;
    if (!window.Plotly && main.querySelector("[data-chart]")) await loadPlotly();
    drawCharts();
  } catch {
    notice.hidden = false;
  }
}

async function pollPage() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, main.dataset.ready === "true" ? POLL_MS : LOADING_POLL_MS));
    if (!document.hidden) await refreshPage();
  }
}

// Returns the parsed response, or throws an Error whose message is for the user.
async function sendForm(form) {
  const { send: path, method = "POST", fields } = form.dataset;
  const parseInput = (name, text) => (form.elements[name].type === "number" && text ? Number(text) : text || null);
  const inputs = [...new FormData(form)].map(([name, value]) => [name, parseInput(name, value.trim())]);
  const body = JSON.stringify({ ...JSON.parse(fields), ...Object.fromEntries(inputs) });
  let response, result;
  try {
    response = await fetchPath(path, { method, body, headers: { "Content-Type": "application/json" } });
    result = await response.json();
  } catch {
    throw new Error("The collector does not answer. Try again.");
  }
  if (!response.ok) throw new Error(`Refused: ${result.error}`);
  return result;
}

async function submitForm(form) {
  const { confirm: question, then: redirectUrl } = form.dataset;
  if (submittingForms.has(form) || (question && !confirm(question))) return;
  // The server renders the progress of a stored command. This element shows the request's own.
  const output = form.closest(".action").querySelector("output[data-local]");
  const showProgress = (state, text) => Object.assign(output, { className: state, textContent: text });
  submittingForms.add(form);
  showProgress("waiting", "Sending…");
  form.closest("details.menu")?.removeAttribute("open");
  try {
    const commands = await sendForm(form);
    if (redirectUrl) return location.assign(redirectUrl);
    form.reset();
    await refreshPage();
    showProgress("done", commands.length || commands.deliveries ? "" : "Done");
    setTimeout(refreshPage, LOADING_POLL_MS); // An online gateway has usually answered by then.
  } catch (error) {
    showProgress("refused", error.message);
  } finally {
    submittingForms.delete(form);
  }
}

addEventListener("submit", (event) => {
  if (!event.target.dataset.send) return;
  event.preventDefault();
  submitForm(event.target);
});
addEventListener("change", (event) => event.target.closest("[data-submit-on-change]")?.submit());
document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
pollPage();
