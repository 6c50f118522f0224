// The map: each file as a strip of segments. A segment's label, size and click are all about the same bytes.

const MOST_SEGMENTS = 4000;
const SEGMENT_PIXELS = 8;

// Runs of leaves: one tensor, the fault, or the neighbouring parts of one top-level field.
function unitsOf(file) {
  const units = [];
  for (const leaf of file.leaves) {
    let owner = leaf.node;
    if (leaf.kind !== "tensor" && leaf.kind !== "fault") while (owner.parent?.parent) owner = owner.parent;
    const last = units.at(-1);
    if (last?.owner === owner) Object.assign(last, { stop: leaf.stop, last: leaf });
    else units.push({ owner, start: leaf.start, stop: leaf.stop, first: leaf, last: leaf });
  }
  return units;
}

// Units too small to see are joined, but never with one that is large enough.
function segmentsOf(file, least) {
  const isApart = (unit) => unit.stop - unit.start >= least || unit.first.kind === "fault";
  const segments = [];
  for (const unit of unitsOf(file)) {
    const last = segments.at(-1);
    if (last && !isApart(unit) && !isApart(last.units[0]) && last.stop - last.start < 4 * least) {
      last.units.push(unit);
      last.stop = unit.stop;
    } else {
      segments.push({ start: unit.start, stop: unit.stop, units: [unit] });
    }
  }
  return segments;
}

// A segment's label and colour, and its node if it is exactly one.
function described({ start, stop, units }) {
  if (units.length > 1) {
    const held = units.filter((unit) => unit.owner.tensor);
    const count = new Set(held.map((unit) => unit.owner.tensor)).size;
    const label = !count ? "several fields" : counted(count, "tensor") + (held.length < units.length ? " and other bytes" : "");
    const isMostly = held.reduce((sum, unit) => sum + unit.stop - unit.start, 0) > (stop - start) / 2;
    return { label, kind: `${isMostly ? "tensor" : "value"} several` };
  }
  const { first, last } = units[0];
  const around = lineage(last.node);
  const node = lineage(first.node).findLast((ancestor) => around.includes(ancestor));
  const isWhole = stop - start === (node.tensor ?? node).size;
  const label = isWhole ? pathOf(node) : `part of ${pathOf(node)}`;
  return { label, kind: first === last ? first.kind : "value", node: stop - start === node.size ? node : null };
}

function drawMap() {
  const isSeveral = model.files.length > 1;
  $("#map").replaceChildren();
  $("#map").classList.toggle("several", isSeveral);
  const most = Math.max(4, Math.min($("#map").clientWidth / SEGMENT_PIXELS, MOST_SEGMENTS / model.files.length));
  for (const file of model.files) {
    if (isSeveral) add($("#map"), "span", "file", file.name).onclick = () => select(file.root);
    const strip = add($("#map"), "div", "strip");
    file.segments = segmentsOf(file, file.size / most);
    for (const segment of file.segments) drawSegment(strip, file, segment);
    file.cursor = add(strip, "span", "cursor");
  }
}

function drawSegment(strip, file, segment) {
  const { label, kind, node } = described(segment);
  const size = segment.stop - segment.start;
  const element = (segment.element = add(strip, "span", `segment ${kind}`, size > file.size / 25 ? label : ""));
  element.style.flexGrow = (1000 * size) / (file.size || 1);
  element.title = `${label}: ${counted(size, "byte")} from offset ${offsetText(segment.start)}`;
  element.onclick = (event) => {
    if (node) return select(node);
    const box = element.getBoundingClientRect();
    const share = Math.max(0, (event.clientX - box.left) / box.width);
    selectByte(file, segment.start + Math.min(Math.floor(share * size), size - 1));
  };
}

function showInMap(node) {
  for (const file of model.files) file.cursor.hidden = file !== node.file || !node.parent || !hasPlace(node);
  const { cursor, segments } = node.file;
  if (cursor.hidden || !segments.length) return;
  // Segments have a least width, so an offset is placed within its own.
  const pixel = (offset, within) => {
    const { start, stop, element } = segments[indexAt(segments, within)];
    return element.offsetLeft + (element.offsetWidth * (offset - start)) / (stop - start || 1);
  };
  const left = pixel(node.start, node.start);
  cursor.style.left = `min(${left}px, 100% - 4px)`;
  cursor.style.width = `${Math.max(0, pixel(node.stop, node.stop - 1) - left)}px`;
  const top = cursor.parentElement.offsetTop;
  if (top < $("#map").scrollTop || top + 30 > $("#map").scrollTop + $("#map").clientHeight) $("#map").scrollTop = top;
}
