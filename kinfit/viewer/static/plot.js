// SVG plots of curves against time.

import { createElement, createLegendEntry, formatNumber } from "./dom.js";
import { RESULT_STYLES } from "./store.js";

const NOMINAL_WIDTH = 380; // `height` applies at this width.
const PANEL_PADDING = 28;
const MARGINS = { left: 52, right: 8, top: 8, bottom: 8, timeAxis: 26 };
const PIXELS_PER_TICK = { x: 70, y: 36 };
const MEASURED_COLOR = "#e4e9f0";

function createShape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Return about `count` round values between `low` and `high`. */
function computeTicks(low, high, count) {
  const minStep = (high - low) / Math.max(count, 3);
  const decade = 10 ** Math.floor(Math.log10(minStep));
  const step = decade * [1, 2, 5, 10].find((factor) => factor * decade >= 0.8 * minStep);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

function computeRange(values) {
  const finite = values.filter(Number.isFinite);
  return [finite.reduce((a, b) => Math.min(a, b), Infinity), finite.reduce((a, b) => Math.max(a, b), -Infinity)];
}

/**
 * Plot `series`, each with `times`, `values` and a `color`, and a `kind` of "line", "points" or
 * "band". A band also has `lower`. Points are hollow where `isFitted` is false.
 */
export function createPlot(series, { label, height, hasTimeAxis = true, maxValue = Infinity }) {
  const width = document.querySelector("aside").clientWidth - PANEL_PADDING;
  height *= width / NOMINAL_WIDTH;
  const [start, end] = computeRange(series.flatMap((item) => item.times));
  const [minimum, maximum] = computeRange([0, ...series.flatMap((item) => item.values)]);
  const padding = 0.05 * (Math.min(maximum, maxValue) - minimum || 1);
  const [low, high] = [minimum - padding, Math.min(maximum, maxValue) + padding];
  const { left, top } = MARGINS;
  const [right, bottom] = [width - MARGINS.right, height - MARGINS.bottom - (hasTimeAxis ? MARGINS.timeAxis : 0)];
  const toX = (time) => left + ((right - left) * (time - start)) / (end - start || 1);
  const toY = (value) => bottom - ((bottom - top) * (Math.min(value, high) - low)) / (high - low);
  const createLabel = (text, attributes) => createShape("text", { "text-anchor": "middle", ...attributes }, text);

  const svg = createShape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label });
  for (const value of computeTicks(low, high, (bottom - top) / PIXELS_PER_TICK.y)) {
    const y = toY(value);
    svg.append(
      createShape("line", { class: "grid", x1: left, x2: right, y1: y, y2: y }),
      createLabel(formatNumber(value), { x: left - 5, y: y + 4, "text-anchor": "end" }),
    );
  }
  svg.append(createLabel(label, { transform: `translate(9 ${(top + bottom) / 2}) rotate(-90)` }));
  if (hasTimeAxis) {
    for (const time of computeTicks(start, end, (right - left) / PIXELS_PER_TICK.x)) {
      svg.append(createLabel(formatNumber(time), { x: Math.min(toX(time), width - 12), y: bottom + 14 }));
    }
    svg.append(createLabel("Time (s)", { x: (left + right) / 2, y: height - 4 }));
  }
  for (const item of series) svg.append(...createSeriesShapes(item, toX, toY));

  const legend = series.filter((item) => item.label).map((item) => createLegendEntry(item.label, item.color));
  return createElement("figure", {}, createElement("figcaption", {}, legend), svg);
}

function createSeriesShapes({ kind, times, values, lower, color, isFitted, width = 1.8 }, toX, toY) {
  const listPoints = (items) =>
    times.flatMap((time, index) => (Number.isFinite(items[index]) ? [[toX(time), toY(items[index]), index]] : []));
  const formatPoints = (points) => points.map(([x, y]) => `${x},${y}`).join(" ");
  const points = listPoints(values);
  if (kind === "band") {
    return [createShape("polygon", { points: formatPoints([...points, ...listPoints(lower).reverse()]), fill: color })];
  }
  if (kind === "line") {
    return [createShape("polyline", { points: formatPoints(points), fill: "none", stroke: color, "stroke-width": width })];
  }
  return points.map(([cx, cy, index]) =>
    createShape("circle", { cx, cy, r: 1.6, stroke: color, fill: isFitted?.[index] === false ? "none" : color }),
  );
}

/** Plot the measured curve, each result's fit and the residuals. `results` is by result name. */
export function createFitPlots(results) {
  const curves = Object.entries(results).flatMap(([name, { curve }]) => (curve ? [{ ...curve, ...RESULT_STYLES[name] }] : []));
  if (!curves.length) return null;
  const createPoints = (curve, values, color) => ({ kind: "points", times: curve.times, isFitted: curve.is_fitted, values, color });
  const measured = { ...createPoints(curves.at(-1), curves.at(-1).measured, MEASURED_COLOR), label: "Measured" };
  const fits = curves.map(({ dense_times, fitted, color, label }) => (
    { kind: "line", times: dense_times, values: fitted, color, label: curves.length > 1 ? label : "Least-squares fit" }
  ));
  const residuals = curves.map((curve) => createPoints(curve, curve.residual, curve.color));
  return createElement(
    "div",
    {},
    createPlot([measured, ...fits], { label: "Concentration (mM)", height: 170, hasTimeAxis: false }),
    createPlot(residuals, { label: "Residual", height: 105 }),
  );
}
