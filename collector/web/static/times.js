// Shows times in one zone: the page's data-time-zone, or else the browser's. It needs no server.
"use strict";

const { timeZone } = new Intl.DateTimeFormat([], { timeZone: document.documentElement.dataset.timeZone || undefined }).resolvedOptions();
const textFormat = new Intl.DateTimeFormat([], { timeZone, dateStyle: "medium", timeStyle: "short" });
// The Swedish locale writes ISO 8601.
const isoFormat = new Intl.DateTimeFormat("sv-SE", { timeZone, dateStyle: "short", timeStyle: "medium" });

// Returns a wall-clock time such as "2027-01-05 14:30:00".
const formatWallTime = (unixMs) => isoFormat.format(unixMs);

function localizeTimes(root) {
  for (const element of root.querySelectorAll("time")) element.textContent = textFormat.format(new Date(element.dateTime));
  for (const element of root.querySelectorAll(".zone")) element.textContent = timeZone;
}

localizeTimes(document);
