// Draws each figure from the embedded runs. Users' text only ever goes into textContent.
"use strict";
const runs = JSON.parse(document.getElementById("runs").textContent);
const tip = document.getElementById("tip");
const reset = document.getElementById("reset");
const MARGIN = { left: 58, right: 16, top: 16, bottom: 24 };
const hidden = new Set();
let zoom = null;

function add(parent, tag, attributes, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function format(value, notation = "standard") {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return Number(value.toPrecision(4)).toExponential();
  return value.toLocaleString("en", { notation: size < 1e4 ? "standard" : notation, maximumSignificantDigits: 7 });
}

function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const gap = [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(rough))).find((g) => g >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => Number(((first + i) * gap).toPrecision(12)));
}

function logTicks(low, high) {
  const decades = Math.log10(high / low);
  if (decades < 1) return ticks(low, high, 5);
  const powers = ticks(Math.floor(Math.log10(low)), Math.log10(high), 6, 1);
  const multiples = decades < 2.5 ? [1, 2, 5] : [1];
  return powers.flatMap((p) => multiples.map((m) => m * 10 ** p)).filter((t) => t >= low && t <= high);
}

const extent = (values) => values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
const shown = () => runs.map((run, index) => ({ ...run, index, colour: "run" + (index % 8) })).filter((run) => !hidden.has(run.index));

function stepRange() {
  const ends = shown().flatMap((run) => [...Object.values(run.series).map((s) => s.steps.at(-1)), run.marks.at(-1)?.[0] ?? 0]);
  return zoom ?? [0, extent([1, ...ends])[1]];
}

function draw(figure) {
  const svg = figure.querySelector("svg");
  const { width, height } = svg.getBoundingClientRect();
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const log = figure.querySelector("input").checked;
  const [first, last] = stepRange();
  svg.replaceChildren();
  if (right <= MARGIN.left) return;

  const curves = shown().filter((run) => Object.hasOwn(run.series, figure.dataset.key)).map((run) => {
    const { steps, values } = run.series[figure.dataset.key];
    const points = steps.map((step, i) => [step, values[i]]);
    return { run, points: points.filter(([step, v]) => step >= first && step <= last && (!log || v === null || v > 0)) };
  });
  const scale = log ? Math.log10 : (v) => v;
  const [least, most] = extent(curves.flatMap((c) => c.points.filter((p) => p[1] !== null).map((p) => scale(p[1]))));
  const floor = !log && "fromZero" in figure.dataset ? Math.min(0, least) : least;
  const pad = (most - floor) * 0.06 || Math.abs(most) * 0.1 || 1;
  const [low, high] = [!log && floor >= 0 ? Math.max(0, floor - pad) : floor - pad, most + pad];
  const x = (step) => MARGIN.left + ((step - first) / (last - first)) * (right - MARGIN.left);
  const y = (value) => bottom - ((scale(value) - low) / (high - low)) * (bottom - MARGIN.top);

  for (const tick of least > most ? [] : log ? logTicks(10 ** low, 10 ** high) : ticks(low, high, height / 32)) {
    add(svg, "line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) });
    add(svg, "text", { x: MARGIN.left - 6, y: y(tick) + 4, "text-anchor": "end" }, format(tick, "compact"));
  }
  add(svg, "line", { class: "grid", x1: MARGIN.left, x2: right, y1: bottom, y2: bottom });
  for (const tick of ticks(first, last, width / 70, 1)) {
    add(svg, "text", { x: x(tick), y: height - 4, "text-anchor": "middle" }, format(tick, "compact"));
  }
  for (const { run, points } of curves) {
    const group = add(svg, "g", { class: run.colour });
    for (const [step, kind] of run.marks.filter(([step]) => step >= first && step <= last)) {
      // With several runs a mark takes its run's colour, and its shape tells the kind.
      const look = { class: "mark " + kind, style: runs.length > 1 && kind !== "fault" ? "color: var(--run)" : "" };
      if (kind === "save") add(group, "text", { ...look, x: x(step), y: bottom + 8 }, "▲");
      else if (kind === "skip") add(group, "text", { ...look, x: x(step), y: MARGIN.top - 4 }, "▼");
      else add(group, "line", { ...look, x1: x(step), x2: x(step), y1: MARGIN.top, y2: bottom });
    }
    let path = "";
    points.forEach(([step, value], i) => {
      if (value === null) return add(group, "text", { class: "mark fault", x: x(step), y: MARGIN.top + 10 }, "×");
      const joined = (j) => (points[j]?.[1] ?? null) !== null;
      path += (joined(i - 1) ? "L" : "M") + x(step).toFixed(1) + " " + y(value).toFixed(1);
      if (points.length <= 30 || !(joined(i - 1) || joined(i + 1))) add(group, "circle", { class: "dot", cx: x(step), cy: y(value), r: 2.5 });
    });
    add(group, "path", { class: "curve", d: path, opacity: curves.length > 1 ? 0.8 : 1 });
  }
  followPointer(svg, curves, { x, y, first, last, right, bottom });
}

function followPointer(svg, curves, { x, y, first, last, right, bottom }) {
  const overlay = add(svg, "g", {});
  const offset = (event) => Math.min(Math.max(event.clientX - svg.getBoundingClientRect().left, MARGIN.left), right);
  const stepAt = (px) => first + ((px - MARGIN.left) / (right - MARGIN.left)) * (last - first);
  let anchor = null;
  svg.onpointerdown = (event) => {
    anchor = offset(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointerup = (event) => {
    const [from, to] = extent([anchor ?? offset(event), offset(event)]);
    anchor = null;
    if (to - from > 6) setZoom([Math.floor(stepAt(from)), Math.ceil(stepAt(to))]);
  };
  svg.onpointerleave = () => {
    overlay.replaceChildren();
    tip.hidden = true;
  };
  svg.onpointermove = (event) => {
    const px = offset(event);
    overlay.replaceChildren();
    tip.replaceChildren();
    if (anchor !== null) {
      add(overlay, "rect", { class: "selection", x: Math.min(anchor, px), width: Math.abs(px - anchor), y: MARGIN.top, height: bottom - MARGIN.top });
    }
    for (const { run, points } of curves.filter((curve) => curve.points.length)) {
      // Height counts a little, so that the tip of a spike can be picked out from its neighbours.
      const top = event.clientY - svg.getBoundingClientRect().top;
      const distance = ([step, v]) => Math.abs(x(step) - px) + Math.abs((v === null ? MARGIN.top : y(v)) - top) / 50;
      const [step, value] = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      if (value !== null) add(overlay, "circle", { class: "dot " + run.colour, cx: x(step), cy: y(value), r: 4 });
      const row = add(tip, "div", { class: run.colour });
      add(row, "b", {}, format(value));
      row.append(" at step " + step.toLocaleString("en") + (runs.length > 1 ? " · " + run.name : ""));
    }
    tip.hidden = !tip.hasChildNodes();
    tip.style.left = Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24)) + "px";
    tip.style.top = Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4) + "px";
  };
}

function setZoom(range) {
  zoom = range;
  reset.disabled = !range;
  figures.forEach(draw);
}

const figures = [...document.querySelectorAll("figure")];
const resized = new ResizeObserver((entries) => entries.forEach((entry) => draw(entry.target)));
for (const figure of figures) {
  // One spike would flatten the rest of a curve, so such a chart starts on a log scale.
  const values = runs.flatMap((run) => run.series[figure.dataset.key]?.values ?? []).filter((v) => v !== null).sort((a, b) => a - b);
  const log = figure.querySelector("input");
  log.checked = figure.dataset.key !== "lr" && !("linear" in figure.dataset) && values[0] > 0 && values.at(-1) > 10 * values[values.length >> 1];
  log.onchange = () => draw(figure);
  draw(figure);
  resized.observe(figure);
}
for (const box of document.querySelectorAll("[data-run]")) {
  box.onchange = () => {
    hidden[box.checked ? "delete" : "add"](Number(box.dataset.run));
    figures.forEach(draw);
  };
}
reset?.addEventListener("click", () => setZoom(null));
