// The controls around the planes: map, background, tools, comparison and colour bar.

import {
  createLegendEntry, formatMapTitle, formatNumber, getElement, setChildren, setChoices, setPressedButton,
} from "./dom.js";
import { editRegions, selectTool } from "./drawing.js";
import { selectLayers, updateDisplay } from "./layers.js";
import { resetView } from "./planes.js";
import { clamp, getMapInfo, state, subscribeToStudy, updateState } from "./store.js";

const MAX_BRUSH_SIZE = 49;

export function initializeToolbar() {
  const addInputHandler = (id, handle) => (getElement(id).oninput = ({ target }) => handle(target.value));
  const updateOverlay = (changes) => updateDisplay(selectLayers().overlay.displayKey, changes);
  addInputHandler("map", (map) => updateState({ map, isMapHidden: false }));
  addInputHandler("colormap", (colormap) => updateOverlay({ colormap }));
  addInputHandler("opacity", (value) => updateState({ opacity: Number(value), isMapHidden: false }));
  addInputHandler("background", (background) => updateState({ background }));
  addInputHandler("frame", (value) => updateState({ frame: Number(value) }));
  getElement("brush-size").onchange = ({ target }) => setBrushSize(target.valueAsNumber || 1);
  getElement("window-low").onchange = getElement("window-high").onchange = () => {
    const [low, high] = ["window-low", "window-high"].map((id) => getElement(id).valueAsNumber);
    if (low < high) updateOverlay({ low, high });
    else renderColorbar();
  };
  getElement("tool").onclick = ({ target }) => target.value && selectTool(target.value);
  getElement("comparison").onclick = ({ target }) => target.value && selectComparison(target.value);
  getElement("undo").onclick = () => editRegions("/undo");
  getElement("redo").onclick = () => editRegions("/redo");
  getElement("reset-view").onclick = resetView;
  subscribeToStudy(
    ["session", "map", "comparison", "opacity", "isMapHidden", "background", "frame", "tool", "brushSize"],
    renderControls,
  );
  subscribeToStudy(["map", "comparison", "displays", "revision"], renderColorbar);
}

/** Set the nearest odd `size`, so that the brush is centred on a voxel. */
export function setBrushSize(size) {
  const brushSize = clamp(size, 1, MAX_BRUSH_SIZE) | 1;
  getElement("brush-size").value = brushSize;
  updateState({ brushSize });
}

/** Return the names of the maps of `comparison`: the parameters first, the standard errors last. */
export function listMaps(comparison = state.comparison) {
  const { stored, refit } = state.session.results;
  const result = comparison === "stored" ? stored : refit;
  const hasDifference = (name) => stored.maps[name] && !stored.maps[name].is_categorical;
  const names = Object.keys(result.maps).filter((name) => comparison !== "difference" || hasDifference(name));
  return names.toSorted((first, second) => first.endsWith("_sd") - second.endsWith("_sd"));
}

export function selectComparison(comparison) {
  const names = listMaps(comparison);
  updateState({ comparison, map: names.includes(state.map) ? state.map : names[0] });
}

function renderControls() {
  const { session, frame, tool } = state;
  const hasFrames = Boolean(session.frame_times);
  setChoices(getElement("map"), listMaps().map((name) => [name, formatMapTitle(getMapInfo(name))]), state.map);
  const backgrounds = hasFrames ? [["anatomy", "Anatomy"], ["frame", "One frame"]] : [];
  setChoices(getElement("background"), [...backgrounds, ["mask", "Fit mask"]], hasFrames ? state.background : "mask");
  getElement("opacity").value = state.isMapHidden ? 0 : state.opacity;
  getElement("frame-control").hidden = !hasFrames || state.background !== "frame";
  if (hasFrames) {
    Object.assign(getElement("frame"), { max: session.frame_times.length - 1, value: frame });
    getElement("frame-label").textContent = `Frame ${frame}, ${formatNumber(session.frame_times[frame])} s`;
  }
  setPressedButton(getElement("tool"), tool);
  getElement("brush-control").hidden = !["brush", "erase"].includes(tool);
  getElement("undo").disabled = !session.can_undo;
  getElement("redo").disabled = !session.can_redo;
  getElement("comparison").hidden = !session.results.refit;
  setPressedButton(getElement("comparison"), state.comparison);
}

function renderColorbar() {
  const display = state.displays[selectLayers().overlay.displayKey];
  if (!display) return;
  const suffix = { stored: "", refit: ", refit", difference: ", refit − stored" }[state.comparison];
  getElement("colorbar-label").textContent = formatMapTitle(getMapInfo(state.map)) + suffix;
  const { categories } = display;
  getElement("continuous-scale").hidden = getElement("colormap").disabled = Boolean(categories);
  setChildren(getElement("categories"), categories?.map(({ label, color }) => createLegendEntry(label, color)));
  if (categories) return;
  getElement("window-low").value = formatNumber(display.low);
  getElement("window-high").value = formatNumber(display.high);
  setChoices(getElement("colormap"), Object.keys(state.colormaps).map((name) => [name, name]), display.colormap);
  const image = new ImageData(256, 1);
  const colormap = state.colormaps[display.colormap];
  for (let index = 0; index < image.width; index++) {
    image.data.set([...colormap.slice(3 * index, 3 * index + 3), 255], 4 * index);
  }
  getElement("colorbar-canvas").getContext("2d").putImageData(image, 0, 0);
}
