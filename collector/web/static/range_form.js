// The range form shows and takes dates in the browser's zone, and the URL holds them in UTC.
// A date with no time in an "until" field includes that day.
"use strict";

(() => {
  const LOCAL_TIME = /^(\d{4})-?(\d\d)-?(\d\d)(?:[T ](\d\d?)(?::?(\d\d))?(?::?(\d\d))?)?$/;
  const form = document.getElementById("range-form");
  const isUntil = (name) => name.endsWith("until");

  // Returns any other text unchanged, such as "7d", a time with an offset, or an invalid date.
  function convertToUtc(text, name) {
    const match = LOCAL_TIME.exec(text);
    if (!match) return text;
    const [year, month, day, hour, minute, second] = match.slice(1).map((digits) => Number(digits ?? 0));
    const date = new Date(year, month - 1, day, hour, minute, second);
    if (date.getMonth() !== month - 1 || date.getDate() !== day || minute > 59 || second > 59) return text;
    const instant = isUntil(name) && match[4] === undefined ? new Date(year, month - 1, day + 1) : date;
    return instant.toISOString().replace(".000", "");
  }

  for (const input of form.querySelectorAll("[data-unix-s]")) {
    const unixMs = 1000 * input.dataset.unixS;
    const wallTime = formatWallTime(unixMs);
    const isMidnight = wallTime.endsWith("00:00:00");
    input.value = isMidnight ? formatWallTime(unixMs - isUntil(input.name)).slice(0, 10) : wallTime.replace(/:00$/, "");
  }
  form.addEventListener("formdata", ({ formData }) => {
    for (const [name, text] of [...formData]) text.trim() ? formData.set(name, convertToUtc(text.trim(), name)) : formData.delete(name);
  });
})();
