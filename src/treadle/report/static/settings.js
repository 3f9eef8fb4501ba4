// The settings of the ticked runs, side by side.

const keysOf = (some) => [...new Set(some.flatMap((run) => [...run.settings.keys()]))];

function differingKeys(some) {
  const begun = some.filter((run) => run.settings.size);
  return keysOf(begun).filter((key) => new Set(begun.map((run) => run.settings.get(key))).size > 1);
}

function drawSettings() {
  const shown = runs.filter((run) => isShown(run) && run.settings.size);
  const differing = differingKeys(shown);
  byId("same").parentElement.hidden = shown.length < 2;
  const same = shown.length < 2 || byId("same").checked ? keysOf(shown).filter((key) => !differing.includes(key)) : [];
  const row = (key) =>
    el(
      differing.includes(key) ? "tr.differs" : "tr",
      el("th", key),
      shown.map((run) => el("td", run.settings.get(key) ?? "–")),
    );
  fill(byId("keys"), el("tr", el("th"), ...shown.map((run) => el("th", run.name))), [...differing, ...same].map(row));
}
