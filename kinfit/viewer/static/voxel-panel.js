// The selected voxel: its curve, fit, residual, parameters and flags.

import { createLoader, getStudyPath, sendRequest } from "./api.js";
import {
  createElement, createList, createMapLabel, createMuted, createNotice, createTable, formatNumber, getElement, setChildren,
} from "./dom.js";
import { explainMissingSource } from "./notices.js";
import { createFitPlots } from "./plot.js";
import { RESULT_STYLES, getMapInfo, state, subscribeToStudy } from "./store.js";

export function initializeVoxelPanel() {
  subscribeToStudy(["cursor", "revision", "tab", "isBusy"], createLoader(loadVoxel));
}

async function loadVoxel() {
  const { cursor, grid, tab } = state;
  if (tab !== "voxel") return;
  const results = await sendRequest(getStudyPath(`voxels/${cursor.join("/")}`));
  if (state.grid !== grid) return;
  const fits = Object.entries(results).filter(([name]) => state.session.results[name]);
  const isFitted = fits.some(([, fit]) => Object.values(fit.values).some(({ value }) => value !== null));
  const title = createElement("h2", {}, `Voxel ${cursor.join(", ")}`);
  setChildren(
    getElement("voxel-panel"),
    createElement("div", { className: "heading" }, title, createMuted(formatPosition(cursor))),
    explainMissingSource("Curves") ?? createFitPlots(results),
    fits.map(([name, fit]) => createFlagNotice(fit, fits.length > 1 ? RESULT_STYLES[name].label : "")),
    isFitted && createValueTable(fits),
  );
}

/** Return the scanner coordinates of the array `indices`, such as "L 12.0 A 3.5 S 40.0 mm". */
function formatPosition(indices) {
  const { affine, planes, unit } = state.grid;
  if (!planes[0].labels.top) return "no orientation in the header";
  const coordinates = ["LR", "PA", "IS"].map((labels, axis) => {
    const value = [...indices, 1].reduce((sum, index, column) => sum + index * affine[axis][column], 0);
    return `${labels[Number(value >= 0)]} ${formatNumber(Math.abs(value), 3)}`;
  });
  return `${coordinates.join(", ")} ${unit === "unknown" ? "mm" : unit}`;
}

function createValueTable(fits) {
  const estimates = fits.flatMap(([, fit]) => Object.entries(fit.values)).filter(([, { value }]) => value !== null);
  const names = [...new Set(estimates.map(([name]) => name))];
  const formatEstimate = ({ value, sd } = {}) => [
    formatNumber(value, fits.length > 1 ? 3 : 4),
    Number.isFinite(sd) && createMuted(` ± ${formatNumber(sd, 2)}`),
  ];
  const rows = names.map((name) => [createMapLabel(getMapInfo(name)), ...fits.map(([, fit]) => formatEstimate(fit.values[name]))]);
  if (fits.some(([, fit]) => fit.model)) rows.push(["Selected model", ...fits.map(([, fit]) => fit.model ?? "–")]);
  const valueLabel = estimates.some(([, { sd }]) => sd !== null) ? "Value ± standard error" : "Value";
  const header = fits.length > 1 ? fits.map(([name]) => RESULT_STYLES[name].label) : [valueLabel];
  return createTable(["Parameter", ...header], rows);
}

function createFlagNotice({ flags, values }, resultLabel) {
  if (!flags.length && !values.rmse) return null; // A network's estimate has no test of fit.
  const text = flags.length ? "Flags" : "No flags";
  const heading = createElement("strong", {}, resultLabel ? `${resultLabel}: ${text.toLowerCase()}` : text);
  return createNotice(flags.length ? "doubtful" : "good compact", heading, createList(flags));
}
