// One chart. With one run, each metric has a colour. With several, each run has a colour and each metric a dash.

const DASHES = [[], [6, 4], [2, 3], [9, 3, 2, 3], [12, 6]];
const CHART_HEIGHT = 132;
const FEW_POINTS = 30;

const charts = new Map(); // Card -> its chart.

const themed = (name) => () => getComputedStyle(document.body).getPropertyValue(name);

// A moving average that is not drawn towards 0 at its start.
function smoothed(values, keep) {
  let total = 0;
  let weight = 0;
  return values.map((value) => (value == null ? null : (total = total * keep + value) / (weight = weight * keep + 1)));
}

class Chart {
  constructor(panel) {
    this.panel = panel;
    this.step = el("span.muted");
    this.area = el("div.area");
    this.legend = el("div.legend");
    this.card = el(
      "div.card.chart",
      el("h3", titled(el("span", panel.title), panel.title), this.step),
      this.area,
      this.legend,
    );
    charts.set(this.card, this);
    onScreen.observe(this.card);
    resized.observe(this.card);
  }

  show(keys, shown) {
    const several = shown.length > 1;
    const lineOf = (key, at, run) => ({
      key,
      run,
      colour: several || keys.length === 1 ? run.colour : colour(at),
      dash: several ? DASHES[at % DASHES.length] : [],
      value: el("b"),
    });
    this.lines = keys.flatMap((key, at) =>
      shown.filter((run) => run.metrics.has(key)).map((run) => lineOf(key, at, run)),
    );
    this.range = stepRange(shown);
    fill(
      this.legend,
      keys.map((key, at) => this.entry(key, at, several)),
    );
    this.readOut();
    this.stale = true;
    if (this.visible) this.draw();
  }

  entry(key, at, several) {
    const lines = this.lines.filter((line) => line.key === key);
    const style = several ? (["solid", "dashed", "dotted"][at % DASHES.length] ?? "dashed") : "solid";
    const swatch = styled(el("i"), { "border-top": `2px ${style} ${several ? "currentColor" : lines[0].colour}` });
    const values = lines.map((line) =>
      several ? styled(el("span", " ", line.run.name, styled(line.value, { color: "inherit" })), { color: line.colour }) : line.value,
    );
    return el("span", swatch, (this.panel.keys ? key.match(this.panel.keys)[1] : key).replaceAll("_", " "), values);
  }

  // The legend gives the values as logged, at the cursor or else at the end.
  readOut() {
    const index = this.plot?.cursor.idx;
    const step = index == null ? null : this.plot.data[0][index];
    this.step.textContent = step == null ? "" : `step ${step}`;
    for (const { run, key, value } of this.lines) {
      const [steps, values] = run.metrics.get(key);
      value.textContent = exactly(step == null ? values.at(-1) : values[steps.indexOf(step)]);
    }
  }

  draw() {
    const keep = this.panel.exact ? 0 : byId("smoothing").valueAsNumber;
    const columns = this.lines.map(({ run, key }) => run.metrics.get(key));
    const data = uPlot.join(columns.map(([steps, values]) => [steps, keep ? smoothed(values, keep) : values]));
    const shape = JSON.stringify(this.lines.map((line) => [line.key, line.run.name, line.colour, line.dash]));
    if (shape === this.shape) {
      this.plot.setData(data);
    } else {
      this.plot?.destroy();
      this.plot = new uPlot(this.options(), data, this.area);
      this.listen(this.plot);
    }
    Object.assign(this, { shape, stale: false });
  }

  listen(plot) {
    let pressedAt;
    plot.over.addEventListener("mousedown", (event) => (pressedAt = event.clientX));
    plot.over.addEventListener("click", (event) => {
      if (Math.abs(event.clientX - pressedAt) > 3) return;
      // Not the cursor's place, which another chart may have set, and which a tap does not move.
      const step = plot.data[0][plot.posToIdx(event.clientX - plot.over.getBoundingClientRect().left)];
      const logged = this.lines.filter(({ run, key }) => run.metrics.get(key)[0].includes(step));
      const candidates = logged.map((line) => line.run);
      if (logged[0]?.key.startsWith("eval/")) compareStep(step, candidates[0]);
      else if (logged.length) browseStep(step, candidates);
    });
  }

  valueRange(low, high) {
    if (low == null || (low === 0 && high === 0)) return [0, 1];
    return uPlot.rangeNum(this.panel.zero ? Math.min(0, low) : low, high, 0.1, true);
  }

  options() {
    const grid = { stroke: themed("--grid"), width: 1 };
    const axis = {
      stroke: themed("--muted"),
      font: "10px system-ui, sans-serif",
      ticks: { show: false },
      gap: 4,
      grid,
    };
    const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));
    const line = ({ colour, dash }, at) => ({
      stroke: colour,
      width: 1.6,
      pxAlign: false,
      dash: dash.map((length) => length * devicePixelRatio),
      points: {
        size: 4,
        fill: colour,
        show: () => valuesOf(this.lines[at].run, this.lines[at].key).length <= FEW_POINTS,
        filter: (plot, series, show) => (show ? null : betweenGaps(plot.data[series])),
      },
    });
    const select = (plot) => {
      const { left, width } = plot.select;
      if (width < 4) return;
      const range = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
      plot.setSelect({ width: 0, height: 0 }, false);
      setZoom(range);
    };
    return {
      width: this.area.clientWidth,
      height: CHART_HEIGHT,
      padding: [8, 12, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { setScale: false }, sync: { key: "step", filters: { pub: isHover } } },
      scales: {
        x: { time: false, range: () => this.range },
        y: { range: (_, low, high) => this.valueRange(low, high) },
      },
      axes: [
        { ...axis, size: 20, space: 44, incrs: wholeSteps, grid: { show: false } },
        { ...axis, size: 44, space: 22, values: (_, ticks) => ticks.map(tickLabel) },
      ],
      series: [{}, ...this.lines.map(line)],
      hooks: { setCursor: [() => this.readOut()], setSelect: [select] },
    };
  }

  remove() {
    onScreen.unobserve(this.card);
    resized.unobserve(this.card);
    charts.delete(this.card);
    this.plot?.destroy();
    this.card.remove();
  }
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const tickLabel = (tick) => (Math.abs(tick) >= 1000 ? compact.format(tick) : figure(tick, 4).replace(/\.?0+e/, "e"));
const isHover = (type) => type === "mousemove" || type === "mouseleave";

// A value with a gap on each side has no line, so it needs a point.
function betweenGaps(values) {
  const known = [...values.keys()].filter((at) => values[at] !== undefined);
  const alone = known.filter(
    (at, i) => values[at] !== null && values[known[i - 1]] == null && values[known[i + 1]] == null,
  );
  return alone.length ? alone : null;
}

// Only what can be seen is drawn, so that the number of metrics does not matter.
const onScreen = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      const chart = charts.get(target);
      if (chart) chart.visible = isIntersecting;
      if (chart?.visible && chart.stale) chart.draw();
    }
  },
  { rootMargin: "300px" },
);

const resized = new ResizeObserver((entries) => {
  for (const { area, plot } of entries.map(({ target }) => charts.get(target))) {
    if (plot && plot.width !== area.clientWidth) plot.setSize({ width: area.clientWidth, height: CHART_HEIGHT });
  }
});
