// The findings, and the table with a row for each run.

const EVALUATION = /^eval\/(.*)\/score$/s;
const UNFILTERED = "reward/unfiltered_mean"; // Dynamic sampling leaves solved groups out of reward/mean.
const PHASES = ["rollout", "train", "publish", "eval"];

const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? el("code", part) : part));

function drawFindings() {
  const findings = runs.flatMap((run) =>
    run.findings.map((finding) =>
      el(
        "div.finding",
        el("span.muted", `${run.name}, step ${finding.step}`),
        el("div", el("b", withCode(finding.problem)), " ", withCode(finding.remedy)),
      ),
    ),
  );
  fill(byId("findings"), findings);
}

function change(values) {
  return el("span", values.length > 1 && el("span.muted", `${figure(values[0])} → `), el("b", figure(values.at(-1))));
}

function timeSpent(run) {
  const seconds = PHASES.map((phase) => sum(valuesOf(run, `time/${phase}`)));
  const total = sum(seconds);
  if (!total) return "–";
  const shares = PHASES.map((phase, at) => ({ phase, at, percent: (100 * seconds[at]) / total }));
  const segment = ({ phase, at, percent }) =>
    titled(styled(el("i"), { width: `${percent}%`, background: colour(at) }), `${phase}: ${duration(seconds[at])}`);
  const named = shares.filter(({ percent }) => percent >= 1).map((s) => `${s.phase} ${Math.round(s.percent)}%`);
  return [el("span.meter", shares.map(segment)), el("b", duration(total)), el("span.muted", ` ${named.join(", ")}`)];
}

function ledger(run) {
  const [started, ...fates] = ["started", "trained", "dropped", "pending"].map((key) => [
    valuesOf(run, `ledger/${key}`).at(-1),
    key,
  ]);
  if (started[0] == null) return "–";
  if (started[0] === fates[0][0]) return [el("b", figure(started[0])), el("span.muted", " all trained")];
  const parts = fates.filter(([count]) => count).map(([count, key]) => `${figure(count)} ${key}`);
  return [el("b", figure(started[0])), el("span.muted", ` = ${parts.join(" + ")}`)];
}

function runRow(run) {
  const box = Object.assign(el("input"), { type: "checkbox", checked: isShown(run) });
  box.onchange = () => {
    chosen.set(run.name, box.checked);
    drawCharts();
  };
  const evaluations = [...run.metrics.keys()]
    .filter((key) => EVALUATION.test(key))
    .map((key) => el("div", el("span.muted", `${key.match(EVALUATION)[1]} `), change(valuesOf(run, key))));
  const cells = [
    el("label", styled(box, { "accent-color": run.colour }), el("b", run.name)),
    el("span.muted", run.model),
    [el("b", figure(lastStep(run))), el("span.muted", ` / ${figure(run.steps)}`)],
    run.supervised
      ? [el("span.muted", "loss "), change(valuesOf(run, "train/loss"))]
      : change(valuesOf(run, run.metrics.has(UNFILTERED) ? UNFILTERED : "reward/mean")),
    evaluations.length ? evaluations : "–",
    ledger(run),
    timeSpent(run),
  ];
  return el(
    "tr",
    cells.map((cell) => el("td", cell)),
  );
}

function drawOverview() {
  const headings = ["Run", "Model", "Step", "Reward", "Evaluation", "Episodes", "Time"];
  fill(
    byId("runs"),
    el(
      "tr",
      headings.map((heading) => el("th", heading)),
    ),
    runs.map(runRow),
  );
  drawFindings();
}
