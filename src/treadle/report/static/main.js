// Connects the controls, draws the page, and keeps a live one up to date.

const POLL_MILLISECONDS = 2000;
const TYPING_MILLISECONDS = 200;

function show(state) {
  const warmUpsLast = [...state.runs].sort((a, b) => Boolean(a.parent) - Boolean(b.parent));
  runs = state.runs.map((run) => ({
    ...run,
    colour: colour(warmUpsLast.indexOf(run)),
    metrics: new Map(run.metrics.map(([key, steps, values]) => [key, [steps, values]])),
  }));
  document.title = `${runs
    .filter(isShown)
    .map((run) => run.name)
    .join(", ")} · Treadle`;
  drawOverview();
  drawCharts();
  updateRollouts();
}

async function follow(known) {
  while (true) {
    try {
      const state = document.hidden ? {} : await ask("state", { known });
      if (state.runs) show(state);
      known = state.stamp ?? known;
      fill(byId("connection"), el("span.live", "● live"));
    } catch (error) {
      fill(byId("connection"), el("span.problem", `Not updating: ${error.message}`));
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
}

function setTheme(dark) {
  document.documentElement.classList.toggle("dark", dark);
  for (const chart of charts.values()) chart.plot?.redraw(false, true);
}

let typing;
form.oninput = () => {
  byId("rollouts").ariaBusy = "true";
  listing.abort();
  clearTimeout(typing);
  typing = setTimeout(listGroups, embedded.live ? TYPING_MILLISECONDS : 0);
};
form.onsubmit = (event) => event.preventDefault();
byId("clear").onclick = () => {
  const run = form.elements.run.value;
  form.reset();
  form.elements.run.value = run;
  listGroups();
};
byId("more").onclick = () => listGroups({ next: true });
byId("newer").onclick = () => listGroups();
byId("groups").onkeydown = moveInList;
byId("group").onmousemove = byId("group").onmouseleave = explainToken;
byId("shade").onchange = drawShading;
byId("smoothing").oninput = byId("metric").oninput = drawCharts;
byId("unzoom").onclick = () => setZoom(null);
byId("theme").onclick = () => setTheme(!document.documentElement.classList.contains("dark"));

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => setTheme(prefersDark.matches);
setTheme(prefersDark.matches);
drawShading();
show(embedded);
if (embedded.live) follow(embedded.stamp);
