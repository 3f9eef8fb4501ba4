// Two evaluations side by side: of two steps of a run, or of two runs.

const PAGE_PAIRS = 25;
const comparison = byId("compare");
let comparing = new AbortController();
let fetched = new Map(); // A choice and its run's version -> its prompts.
let followsLatest = true;

const heldSteps = (run) => (embedded.live ? run.evaluations : Object.keys(run.answers).map(Number));
const choiceOf = (run, step) => `${step} ${run.name}`;
const meanReward = (entry) => entry && sum(entry.samples.map((each) => each.reward)) / entry.samples.length;

async function promptsOf(choice, signal) {
  const [, step, name] = choice.match(/^(\d+) (.*)/s);
  const run = runs.find((each) => each.name === name);
  const key = `${run.version} ${choice}`;
  if (!embedded.live) return [key, run.answers[step]];
  return [key, fetched.get(key) ?? (await ask("answers", { run: name, step }, signal)).prompts];
}

function changeOf([before, after]) {
  if (!before || !after) return null;
  const gain = meanReward(after) - meanReward(before);
  return gain > 0 ? "better" : gain < 0 ? "worse" : "same score";
}

function side(entry, label) {
  const sample = (each) => [
    el(
      "div.head",
      el("span.muted", label),
      el("b", each.reward == null ? "not graded" : `reward ${figure(each.reward)}`),
      each.status !== "completed" && tag(each.status, "warn"),
    ),
    each.error && el("div.call.fault", each.error),
    (each.earlier ?? []).map((row) => el("div.text.read", row.completion)),
    el("div.text.said", each.completion),
    Object.keys(each.rewards ?? {}).length > 1 &&
      el("div.facts", ...Object.entries(each.rewards).map(([name, value]) => el("span", `${name} ${figure(value)}`))),
    notesOf(each),
  ];
  return el("div.side", entry ? entry.samples.map(sample) : el("span.muted", `${label} does not have this prompt.`));
}

function drawPair(pair, labels) {
  const [{ row, prompt, gold }, change] = [pair[1] ?? pair[0], changeOf(pair)];
  const about = el(
    "div",
    el("div.head", el("span.muted", `row ${row}`), change && tag(change, { better: "good", worse: "bad" }[change])),
    el("div.text", prompt),
    gold && el("div.text.read.gold", el("span.muted", "Gold answer: "), el("bdi", gold)),
  );
  return el("div.pair", about, ...pair.map((entry, at) => side(entry, labels[at])));
}

function drawPairs(both) {
  const { left, right, set, change, words } = comparison.elements;
  const sets = [...new Set(both.flat().map((entry) => entry.set))];
  offer(set, sets.map((name) => [name, name]));
  set.value = takeWanted("set", sets) ?? set.value;
  set.hidden = sets.length < 2;
  const pairs = new Map();
  both.forEach((entries, at) => {
    for (const entry of entries.filter((each) => each.set === set.value)) {
      // Two runs may have other data under one name, so a row's number is not enough.
      const key = `${entry.row} ${entry.gold}`;
      pairs.set(key, Object.assign(pairs.get(key) ?? [null, null], { [at]: entry }));
    }
  });
  const text = words.value.toLowerCase();
  const texts = (entry) => [entry.prompt, entry.gold, ...entry.samples.map((each) => each.completion)];
  const mentions = (entry) => entry && texts(entry).some((each) => each.toLowerCase().includes(text));
  const found = [...pairs.values()].filter((pair) => ["", changeOf(pair)].includes(change.value) && pair.some(mentions));
  const count = (kind) => `${[...pairs.values()].filter((pair) => changeOf(pair) === kind).length} ${kind}`;
  const scope = embedded.live ? "" : " in this report";
  fill(byId("tally"), `${plural(pairs.size, "prompt")}${scope}: ${count("better")}, ${count("worse")}`);
  const labels = [left, right].map((select) => select.selectedOptions[0].text);
  const more = () => {
    byId("pairs").append(...found.splice(0, PAGE_PAIRS).map((pair) => drawPair(pair, labels)));
    byId("more-pairs").hidden = !found.length;
  };
  fill(byId("pairs"), !found.length && el("p.empty", "No prompt is like that."));
  (byId("more-pairs").onclick = more)();
}

async function compare() {
  comparing.abort();
  const { signal } = (comparing = new AbortController());
  const { left, right } = comparison.elements;
  if (!left.value) return;
  byId("evaluations").ariaBusy = "true";
  try {
    const both = await Promise.all([left, right].map((select) => promptsOf(select.value, signal)));
    if (signal.aborted) return;
    fetched = new Map(both);
    drawPairs(both.map(([, prompts]) => prompts));
  } catch (error) {
    if (signal.aborted) return;
    fill(byId("pairs"), el("p.empty", error.message));
  }
  byId("evaluations").ariaBusy = "false";
  writeAddress();
}

// The later side moves on to each new evaluation, until the reader touches the section.
function updateAnswers(again) {
  const { left, right } = comparison.elements;
  const label = (run, step) => `${runs.length > 1 ? `${run.name}, ` : ""}step ${step}`;
  const options = runs.flatMap((run) => heldSteps(run).map((step) => [choiceOf(run, step), label(run, step)]));
  const [before, known] = [[left.value, right.value], options.map(([value]) => value)];
  byId("evaluations").hidden = !options.length;
  const run = runs.find((each) => isShown(each) && heldSteps(each).length) ?? runs.find((each) => heldSteps(each).length);
  for (const select of [left, right]) offer(select, options);
  if (!run) return;
  const [wantedLeft, wantedRight] = [takeWanted("left", known), takeWanted("right", known)];
  followsLatest &&= !wantedLeft && !wantedRight;
  left.value = wantedLeft ?? (known.includes(before[0]) ? before[0] : choiceOf(run, heldSteps(run)[0]));
  const latest = choiceOf(run, heldSteps(run).at(-1));
  right.value = wantedRight ?? (!followsLatest && known.includes(before[1]) ? before[1] : latest);
  if (again || left.value !== before[0] || right.value !== before[1]) compare();
}

function compareStep(step, run) {
  const { left, right } = comparison.elements;
  if (!heldSteps(run).includes(step)) return;
  followsLatest = false;
  [left.value, right.value] = [choiceOf(run, heldSteps(run)[0]), choiceOf(run, step)];
  compare();
  goTo("evaluations");
}
