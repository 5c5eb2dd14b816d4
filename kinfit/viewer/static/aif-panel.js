// The AIF with its band, verdict, anchors, uncertainty and vessel voxels.

import { createLoader, getStudyPath, sendRequest } from "./api.js";
import {
  createElement, createList, createMapLabel, createNotice, createTable, createText, formatCount, formatNumber,
  formatPercent, formatSentence, getElement, setChildren,
} from "./dom.js";
import { VESSEL_COLOR } from "./plane-view.js";
import { createPlot } from "./plot.js";
import { RESULT_STYLES, getMapInfo, state, subscribeToStudy, updateState } from "./store.js";

const MAX_BAND_TO_PEAK_RATIO = 2; // A wider band is clipped.
const ANCHOR_LABELS = {
  tail: "Specified tail",
  reference: "Reference tissue",
  vessels: "Vessels",
  population: "Population",
  volume: "Lower bound (ve + vp ≤ 1)",
};

export function initializeAifPanel() {
  subscribeToStudy(["revision", "tab", "comparison"], createLoader(loadAifs));
}

async function loadAifs() {
  if (state.tab !== "aif") return;
  const { grid } = state;
  const curves = await sendRequest(getStudyPath("aifs"));
  const name = state.comparison === "stored" ? "stored" : "refit";
  if (state.grid !== grid || !curves[name]) return;
  const { aif, notes } = state.session.results[name];
  const createHeading = (text) => createElement("h2", {}, text);
  setChildren(
    getElement("aif-panel"),
    createHeading(`Arterial input function${curves.refit ? ` (${name})` : ""}`),
    createAifPlot(curves, name),
    createText("", `${formatSentence(aif.description)}.`),
    createVerdict(aif.verdict),
    createVesselControls(curves[name].vessel_voxels),
    createHeading("Scale"),
    createAnchorTable(aif),
    createText("muted", `Set by ${aif.anchor.description}.`),
    aif.uncertainty && [createHeading("Uncertainty from the AIF"), createUncertaintyTable(aif.uncertainty)],
    notes?.length && [createHeading("Notes"), createList(notes)],
  );
}

function createAifPlot(curves, selectedName) {
  const series = Object.entries(curves).map(([name, { samples: [times, values] }]) => {
    const { color, label } = RESULT_STYLES[name];
    return { kind: "line", times, values, color, label: curves.refit ? label : "AIF" };
  });
  const peak = series.flatMap(({ values }) => values).reduce((a, b) => Math.max(a, b));
  if (curves[selectedName].band) {
    const [times, lower, values] = curves[selectedName].band;
    series.unshift({ kind: "band", times, lower, values, color: `${RESULT_STYLES[selectedName].color}44`, label: "95% band" });
  }
  return createPlot(series, { label: "Plasma (mM)", height: 190, maxValue: MAX_BAND_TO_PEAK_RATIO * peak });
}

function createVerdict(verdict) {
  if (!verdict) return createNotice("", "No verdict: only an AIF from tissue is assessed.");
  const heading = createElement("strong", {}, `Verdict: ${verdict.level}`);
  return createNotice(verdict.level, heading, createList(verdict.reasons));
}

function createAnchorTable({ anchor, anchors = anchor.tail_mM ? [{ ...anchor, weight: 1 }] : [] }) {
  const rows = anchors.map(({ kind, tail_mM, relative_sd, weight }) => [
    ANCHOR_LABELS[kind] ?? kind,
    formatNumber(tail_mM, 3),
    formatPercent(relative_sd),
    formatPercent(weight),
  ]);
  return rows.length && createTable(["Anchor", "Tail (mM)", "SD", "Weight"], rows);
}

function createUncertaintyTable(uncertainty) {
  const rows = Object.entries(uncertainty)
    .filter(([name]) => getMapInfo(name))
    .map(([name, { relative_sd, median_interval_95: interval }]) => [
      createMapLabel(getMapInfo(name)),
      formatPercent(relative_sd),
      interval ? interval.map((value) => formatNumber(value, 3)).join(" to ") : "–",
    ]);
  return createTable(["Study median", "SD", "95% interval"], rows);
}

function createVesselControls(voxels) {
  if (!voxels.length) return createText("muted", "No vessel voxels are recorded for this AIF.");
  const onchange = ({ target }) => updateState({ showsVessels: target.checked });
  const checkbox = createElement("input", { type: "checkbox", checked: state.showsVessels, onchange, style: `accent-color: ${VESSEL_COLOR}` });
  const onclick = () => {
    // Each click selects the next slice that has vessel voxels.
    const axis = state.largeAxis;
    const sorted = voxels.toSorted((first, second) => first[axis] - second[axis]);
    updateState({ cursor: sorted.find((voxel) => voxel[axis] > state.cursor[axis]) ?? sorted[0] });
  };
  return createElement(
    "div",
    { className: "heading" },
    createElement("label", { className: "row" }, checkbox, `Outline the ${formatCount(voxels.length, "vessel voxel")}`),
    createElement("button", { onclick }, "Go to vessel"),
  );
}
