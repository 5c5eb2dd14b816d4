// One plane: its slice, outlines and cursor, and the mapping between the screen and voxels.

import { createLoader } from "./api.js";
import { createElement, formatNumber, setChildren } from "./dom.js";
import { composePixels, loadDisplay, loadSlice, selectLayers } from "./layers.js";
import { getRegionColor, state, updateState } from "./store.js";

export const VESSEL_COLOR = "#2ef2ff";
const MARGIN = 22; // CSS pixels, for the orientation labels
const MAX_SCALE_BAR_WIDTH = 120; // CSS pixels
const MIN_OBLIQUITY_DEGREES = 1;

export class PlaneView {
  /** The stroke that is drawn until a slice of its `revision` arrives. Its pixels are row-major. */
  stroke = null;
  #slices = null;
  #image = document.createElement("canvas");

  constructor(axis) {
    this.axis = axis;
    this.canvas = createElement("canvas");
    this.element = createElement("div", { className: "plane" }, this.canvas);
    this.element.dataset.axis = axis;
    this.loadSlices = createLoader(() => this.#requestSlices());
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  get plane() {
    return state.grid.planes[this.axis];
  }

  get columnCount() {
    return state.grid.shape[this.plane.column_axis];
  }

  get rowCount() {
    return state.grid.shape[this.plane.row_axis];
  }

  /** Forget the previous study's image, and label the edges. */
  reset() {
    this.#slices = null;
    this.caption = createElement("span", { className: "caption" });
    const labels = Object.entries(this.plane.labels).map(([className, text]) =>
      createElement("span", { className }, text),
    );
    const onclick = () => updateState({ largeAxis: this.axis });
    setChildren(this.element, this.canvas, labels, this.caption, createElement("button", { onclick }, "Enlarge"));
  }

  /** Return the image's top left corner and the size of one voxel, in CSS pixels. */
  computeTransform() {
    const { column_axis, row_axis, column_step, row_step } = this.plane;
    const [width, height] = [this.canvas.clientWidth, this.canvas.clientHeight];
    const sizes = state.grid.voxel_size;
    const scale = state.zoom * Math.min(
      (width - 2 * MARGIN) / (this.columnCount * sizes[column_axis]),
      (height - 2 * MARGIN) / (this.rowCount * sizes[row_axis]),
    );
    const [voxelWidth, voxelHeight] = [scale * sizes[column_axis], scale * sizes[row_axis]];
    return {
      voxelWidth,
      voxelHeight,
      left: width / 2 - voxelWidth * (this.columnCount / 2 + column_step * state.pan[column_axis]),
      top: height / 2 - voxelHeight * (this.rowCount / 2 + row_step * state.pan[row_axis]),
    };
  }

  /** Return the fractional [column, row] under a pointer event. */
  locatePointer(event) {
    const { left, top, voxelWidth, voxelHeight } = this.computeTransform();
    const bounds = this.canvas.getBoundingClientRect();
    return [(event.clientX - bounds.left - left) / voxelWidth, (event.clientY - bounds.top - top) / voxelHeight];
  }

  containsPixel(column, row) {
    return column >= 0 && column < this.columnCount && row >= 0 && row < this.rowCount;
  }

  /** Return the array indices of a pixel of the current slice. */
  convertToVoxel(column, row) {
    const [columnIndex, rowIndex] = this.#applyFlips(column, row);
    return state.cursor.with(this.plane.column_axis, columnIndex).with(this.plane.row_axis, rowIndex);
  }

  #applyFlips(column, row) {
    const { column_step, row_step } = this.plane;
    return [column_step > 0 ? column : this.columnCount - 1 - column, row_step > 0 ? row : this.rowCount - 1 - row];
  }

  async #requestSlices() {
    const [layers, index] = [selectLayers(), state.cursor[this.axis]];
    const { grid, regionRevision } = state;
    const [base, overlay, regions, vessels] = await Promise.all([
      ...Object.values(layers).map((layer) => layer && loadSlice(layer, this.axis, index)),
      loadDisplay(layers.base),
      loadDisplay(layers.overlay),
    ]);
    if (state.grid !== grid) return;
    this.#slices = { layers, index, base, overlay, regions, vessels };
    if (this.stroke?.revision <= regionRevision) this.stroke = null;
    this.composeImage();
    Object.assign(this.element.dataset, { slice: index, base: layers.base.layer, overlay: layers.overlay.layer });
  }

  composeImage() {
    if (!this.#slices) return;
    const { layers, base, overlay } = this.#slices;
    const [baseDisplay, display] = [layers.base, layers.overlay].map((layer) => state.displays[layer.displayKey]);
    if (!baseDisplay || !display) return;
    const image = new ImageData(this.columnCount, this.rowCount);
    composePixels(image.data, base, baseDisplay, overlay, display);
    Object.assign(this.#image, { width: image.width, height: image.height });
    this.#image.getContext("2d").putImageData(image, 0, 0);
    this.draw();
  }

  draw() {
    this.canvas.width = Math.round(this.canvas.clientWidth * devicePixelRatio);
    this.canvas.height = Math.round(this.canvas.clientHeight * devicePixelRatio);
    if (!state.grid || !this.#slices) return;
    const context = this.canvas.getContext("2d");
    const { left, top, voxelWidth, voxelHeight } = this.computeTransform();
    const matrix = new DOMMatrix([voxelWidth, 0, 0, voxelHeight, left, top]);
    const { regions, vessels, index } = this.#slices;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.imageSmoothingEnabled = false;
    context.drawImage(this.#image, left, top, voxelWidth * this.columnCount, voxelHeight * this.rowCount);

    const strokePath = (path, color, lineWidth) => {
      const transformed = new Path2D();
      transformed.addPath(path, matrix);
      Object.assign(context, { strokeStyle: color, lineWidth, lineCap: "square" });
      context.stroke(transformed);
    };
    strokePath(this.#traceCursor(), "#ffffff88", 1);
    for (const { key } of state.session.regions) {
      const stroke = this.stroke?.key === key ? this.stroke : null;
      const isInside = (pixel) => (stroke?.pixels.has(pixel) ? !stroke.isErasing : (regions?.[pixel] >> key) & 1);
      strokePath(this.#traceOutline(isInside), getRegionColor(key), key === state.regionKey ? 2 : 1);
      if (stroke?.path) strokePath(stroke.path, getRegionColor(key), 1.5);
    }
    if (vessels) strokePath(this.#traceOutline((pixel) => vessels[pixel]), VESSEL_COLOR, 2);

    if (this.axis === state.largeAxis && this.plane.labels.top) this.#drawScaleBar(context, voxelWidth);

    const tilt = state.grid.obliquity_degrees;
    const isTiltShown = tilt >= MIN_OBLIQUITY_DEGREES && this.axis === state.largeAxis;
    this.caption.textContent = `${this.plane.name} ${index}${isTiltShown ? `, oblique by ${Math.round(tilt)}°` : ""}`;
  }

  /** Draw a round length of at most `MAX_SCALE_BAR_WIDTH` pixels in the bottom right corner. */
  #drawScaleBar(context, voxelWidth) {
    const pixelsPerMm = voxelWidth / state.grid.voxel_size[this.plane.column_axis];
    const maxLength = MAX_SCALE_BAR_WIDTH / pixelsPerMm;
    const decade = 10 ** Math.floor(Math.log10(maxLength));
    const length = decade * [5, 2, 1].find((factor) => factor * decade <= maxLength);
    const [right, bottom] = [this.canvas.clientWidth - 10, this.canvas.clientHeight - 8];
    Object.assign(context, { fillStyle: "#c9d3df", font: "12px system-ui, sans-serif", textAlign: "right" });
    context.fillRect(right, bottom, -length * pixelsPerMm, -2);
    context.fillText(`${formatNumber(length)} mm`, right, bottom - 7);
  }

  /** Return a box around the selected voxel, with lines from near it to the image's edges. */
  #traceCursor() {
    const [column, row] = this.#applyFlips(state.cursor[this.plane.column_axis], state.cursor[this.plane.row_axis]);
    const [x, y] = [column + 0.5, row + 0.5];
    return new Path2D(
      `M${column} ${row}h1v1h-1z M0 ${y}H${column} M${column + 1} ${y}H${this.columnCount}` +
        `M${x} 0V${row} M${x} ${row + 1}V${this.rowCount}`,
    );
  }

  /** Return the voxel edges between the pixels for which `isInside` holds and all others. */
  #traceOutline(isInside) {
    const { columnCount, rowCount } = this;
    const path = new Path2D();
    const addEdge = (x, y, width, height) => {
      path.moveTo(x, y);
      path.lineTo(x + width, y + height);
    };
    for (let pixel = 0; pixel < columnCount * rowCount; pixel++) {
      if (!isInside(pixel)) continue;
      const [column, row] = [pixel % columnCount, Math.floor(pixel / columnCount)];
      if (row === 0 || !isInside(pixel - columnCount)) addEdge(column, row, 1, 0);
      if (row === rowCount - 1 || !isInside(pixel + columnCount)) addEdge(column, row + 1, 1, 0);
      if (column === 0 || !isInside(pixel - 1)) addEdge(column, row, 0, 1);
      if (column === columnCount - 1 || !isInside(pixel + 1)) addEdge(column + 1, row, 0, 1);
    }
    return path;
  }
}
