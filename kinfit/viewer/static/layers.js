// Which layers are displayed, their windows, and their conversion to pixels.

import { getStudyPath, sendRequest } from "./api.js";
import { clamp, getMapInfo, state, updateState } from "./store.js";

const MAX_CACHED_SLICE_COUNT = 120;
const OPACITY_SLOPE = 12; // As in the report, a map is opaque from 1/12 of its window.
const sliceCache = new Map();
const defaultDisplays = new Map();

export function clearLayerCaches() {
  sliceCache.clear();
  defaultDisplays.clear();
}

/** Return the layer names, and the keys of their windows. Stored and refit maps share a window. */
export function selectLayers() {
  const { session, comparison, map, background, frame, tab } = state;
  let base = { layer: "mask", displayKey: "mask" };
  if (background === "anatomy" && session.frame_times) base = { layer: "anatomy", displayKey: "anatomy" };
  if (background === "frame" && session.frame_times) {
    const lastFrame = `frame:${session.frame_times.length - 1}`;
    base = { layer: `frame:${frame}`, displayKey: "frame", windowLayer: lastFrame };
  }
  const layer = `${comparison}:${map}`;
  const hasOwnDisplay = comparison === "difference" || getMapInfo(map).is_categorical;
  const displayKey = hasOwnDisplay ? `${layer}:${session.revision}` : map;
  const resultName = comparison === "stored" ? "stored" : "refit";
  const hasVessels = tab === "aif" && state.showsVessels && session.results[resultName].vessel_count;
  return {
    base,
    overlay: { layer, displayKey },
    regions: session.regions.length ? { layer: "regions" } : null,
    vessels: hasVessels ? { layer: `vessels:${resultName}` } : null,
  };
}

function getOrRequest(cache, key, path) {
  if (!cache.has(key)) {
    const request = sendRequest(getStudyPath(path));
    request.catch(() => cache.delete(key));
    cache.set(key, request);
  }
  return cache.get(key);
}

export async function loadDisplay({ layer, displayKey, windowLayer = layer }) {
  const { grid } = state;
  const display = await getOrRequest(defaultDisplays, displayKey, `layers/${windowLayer}`);
  if (state.grid === grid && !state.displays[displayKey]) updateDisplay(displayKey, display);
}

export function updateDisplay(displayKey, changes) {
  const display = { ...state.displays[displayKey], ...changes };
  updateState({ displays: { ...state.displays, [displayKey]: display } });
}

export function loadSlice({ layer }, axis, index) {
  const path = `layers/${layer}/${axis}/${index}`;
  const isConstant = /^(stored|mask|frame|anatomy)/.test(layer);
  const revision = isConstant ? "" : `${state.revision}.${layer === "regions" && state.regionRevision}`;
  if (sliceCache.size > MAX_CACHED_SLICE_COUNT) sliceCache.delete(sliceCache.keys().next().value);
  return getOrRequest(sliceCache, `${path}@${revision}`, path);
}

/** Return flat RGB `colors`, and functions from a value to its index in them and to its opacity. */
function createColorScale({ categories, colormap, low, high }) {
  if (categories) {
    const colors = categories.flatMap(({ color }) => color.match(/\w\w/g).map((digits) => parseInt(digits, 16)));
    return { colors, toIndex: (value) => value, toOpacity: (value) => Number(value >= 0) };
  }
  const slope = OPACITY_SLOPE / Math.max(Math.abs(low), Math.abs(high));
  const isVisible = (value) => (low < 0 ? !Number.isNaN(value) : value >= low);
  return {
    colors: state.colormaps[colormap],
    toIndex: (value) => Math.round(255 * clamp((value - low) / (high - low), 0, 1)),
    toOpacity: (value) => (isVisible(value) ? Math.min(Math.abs(value) * slope, 1) : 0),
  };
}

/** Blend the map over the grey background into the RGBA `pixels`. */
export function composePixels(pixels, base, baseDisplay, overlay, overlayDisplay) {
  const { colors, toIndex, toOpacity } = createColorScale(overlayDisplay);
  const opacity = state.isMapHidden ? 0 : state.opacity;
  const greyScale = 255 / (baseDisplay.high - baseDisplay.low);
  for (let index = 0; index < base.length; index++) {
    const grey = clamp((base[index] - baseDisplay.low) * greyScale, 0, 255) || 0;
    const alpha = opacity * toOpacity(overlay[index]);
    const offset = 3 * (toIndex(overlay[index]) || 0);
    for (let channel = 0; channel < 3; channel++) {
      pixels[4 * index + channel] = grey + alpha * (colors[offset + channel] - grey);
    }
    pixels[4 * index + 3] = 255;
  }
}
