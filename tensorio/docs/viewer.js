"use strict";
const model = JSON.parse(document.getElementById("model").textContent);
const $ = (selector) => document.querySelector(selector);
const KINDS = {
  tensor: "tensors", data: "other data", text: "text", size: "sizes and offsets", value: "other fields",
  filler: "padding and syntax", fault: "fault",
};
const ROW_HEIGHT = 22;
const number = (n) => n.toLocaleString("en-US");
const bytes = (n) => `${number(n)} byte${n === 1 ? "" : "s"}`;
const hex = (n, digits) => n.toString(16).padStart(digits, "0");
let selected = null;
let shown = null; // the file in the hex view
let rows = [];

function add(parent, tag, className, text) {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  if (text !== undefined) element.textContent = text;
  return element;
}

// The index of the last item that starts at or before an offset.
function indexAt(items, offset) {
  let low = 0;
  for (let high = items.length; high - low > 1; ) {
    const middle = (low + high) >> 1;
    if (items[middle].start <= offset) low = middle;
    else high = middle;
  }
  return low;
}

// The field tree

function grow(file) {
  file.root = { file, step: file.name, start: 0, stop: file.size, children: [], value: bytes(file.size) };
  const open = [file.root];
  let start = 0;
  file.leaves = file.spans.map(([size, kind, value, shared, steps]) => {
    open.length = shared + 1;
    for (const [step, meaning] of steps) {
      const parent = open.at(-1);
      open.push({ file, parent, step, start, children: [], tensors: [], meaning: model.meanings[meaning] });
      if (step !== ".(syntax)") parent.children.push(open.at(-1));
    }
    const node = Object.assign(open.at(-1), { kind, value });
    for (const holder of open.slice(1)) {
      holder.stop = start + size;
      if (kind === "tensor") holder.tensors.push(node.step);
    }
    start += size;
    return { start: start - size, kind, node: node.step === ".(syntax)" ? node.parent : node };
  });
}

// What a structure shows while it is closed: its name, its tensors, or its items if they are plain values.
function summary(node) {
  const items = node.children.filter((child) => /^\[\d+\]$/.test(child.step));
  const name = node.children.find((child) => /^\.(name|key)$/.test(child.step) && child.value);
  if (name) return name.value;
  if (node.children.at(-1)?.kind === "folded") return "";
  if (node.tensors.length) return node.tensors.length > 1 ? `${number(node.tensors.length)} tensors` : node.tensors[0];
  if (items.length && items.every((item) => item.value)) return `[${items.map((item) => item.value).join(", ")}]`;
  if (items.length) return `${number(items.length)} item${items.length === 1 ? "" : "s"}`;
  return node.children.length === 1 && node.children[0].step === ".count" ? "[]" : "";
}

function draw(node, list) {
  node.item = add(list, "li");
  node.item.setAttribute("role", "treeitem");
  if (node.children.length) node.item.setAttribute("aria-expanded", false);
  node.row = add(node.item, "div", "row");
  node.row.node = node;
  add(node.row, "span", "twist");
  add(node.row, "span", "name", node.kind === "tensor" || !node.parent ? node.step : node.step.replace(/^\./, ""));
  add(node.row, "span", `what ${node.kind ?? "filler"}`, node.value || summary(node));
  add(node.row, "span", "bytes", number(node.stop - node.start));
}

const isOpen = (node) => node.item.getAttribute("aria-expanded") === "true";

function setOpen(node, open) {
  if (!node.children.length) return;
  if (open && !node.list) {
    node.list = add(node.item, "ul");
    node.list.setAttribute("role", "group");
    for (const child of node.children) draw(child, node.list);
  }
  node.item.setAttribute("aria-expanded", open);
}

function lineage(node) {
  return node ? [...lineage(node.parent), node] : [];
}

function select(node, offset) {
  for (const ancestor of lineage(node.parent)) setOpen(ancestor, true);
  selected?.item.removeAttribute("aria-selected");
  selected = node;
  node.item.setAttribute("aria-selected", true);
  reveal($("#tree"), node.row.offsetTop);
  const path = lineage(node).slice(1).map((ancestor) => ancestor.step).join("");
  $("#path").textContent = node.kind === "tensor" || !node.parent ? node.step : path;
  $("#value").textContent = node.value || summary(node);
  $("#value").className = node.kind ?? "";
  const start = `offset ${number(node.start)} (0x${hex(node.start, 1)}) of ${node.file.name}`;
  $("#place").textContent = node.parent
    ? `${bytes(node.stop - node.start)} from ${start}`
    : "Select a field or a byte to see what it means.";
  $("#meaning").replaceChildren();
  (node.meaning ?? "").split("`").forEach((text, index) => add($("#meaning"), index % 2 ? "code" : "span", "", text));
  for (const file of model.files) {
    file.cursor.hidden = file !== node.file;
    file.cursor.style.left = `${(100 * node.start) / file.size}%`;
    file.cursor.style.width = `${(100 * (node.stop - node.start)) / file.size}%`;
  }
  if (shown !== node.file) layOut(node.file);
  reveal($("#hex"), indexAt(rows, offset ?? node.start) * ROW_HEIGHT);
  paint();
}

function reveal(pane, top) {
  if (top < pane.scrollTop || top + 2 * ROW_HEIGHT > pane.scrollTop + pane.clientHeight) {
    pane.scrollTop = top - pane.clientHeight / 3;
  }
}

function selectByte(file, offset) {
  select(file.leaves[indexAt(file.leaves, offset)].node, offset);
}

// The hex view. Only the rows in sight exist as elements.

function layOut(file) {
  const width = $("#hex").clientWidth < 600 ? 8 : 16;
  shown = file;
  rows = [];
  let end = 0;
  for (const [first, encoded] of file.runs) {
    const run = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
    if (first > end) rows.push({ start: end, skipped: first - end });
    for (let at = 0; at < run.length; at += width) rows.push({ start: first + at, codes: run.subarray(at, at + width) });
    end = first + run.length;
  }
  $("#rows").style.height = `${rows.length * ROW_HEIGHT}px`;
  $("#rows").style.setProperty("--width", width);
}

function paint() {
  const first = Math.max(0, Math.floor($("#hex").scrollTop / ROW_HEIGHT) - 4);
  const digits = Math.max(4, hex(shown.size, 1).length);
  $("#rows").replaceChildren();
  rows.slice(first, first + $("#hex").clientHeight / ROW_HEIGHT + 9).forEach((row, index) => {
    const line = add($("#rows"), "div", "line");
    line.style.top = `${(first + index) * ROW_HEIGHT}px`;
    add(line, "span", "offset", row.skipped ? " ".repeat(digits) : hex(row.start, digits));
    if (row.skipped) return cell(line, row.start, `⋯ ${number(row.skipped)} more bytes`).classList.add("skipped");
    const [codes, characters] = [add(line, "span", "codes"), add(line, "span", "characters")];
    row.codes.forEach((code, column) => {
      cell(codes, row.start + column, hex(code, 2));
      cell(characters, row.start + column, code >= 32 && code < 127 ? String.fromCharCode(code) : "·");
    });
  });
}

function cell(parent, offset, text) {
  const leaf = shown.leaves[indexAt(shown.leaves, offset)];
  const element = add(parent, "span", leaf.kind, text);
  element.dataset.offset = offset;
  element.classList.toggle("first", offset === leaf.start);
  element.classList.toggle("on", Boolean(selected.parent) && selected.start <= offset && offset < selected.stop);
  return element;
}

// The map

function chart(file) {
  if (model.files.length > 1) add($("#map"), "span", "file", file.name);
  const strip = add($("#map"), "div", "strip");
  for (const [start, size, kind, label] of file.segments) {
    const segment = add(strip, "span", `segment ${kind}`, size > file.size / 25 ? label : "");
    segment.style.left = `${(100 * start) / file.size}%`;
    segment.style.width = `${(100 * size) / file.size}%`;
    segment.title = `${label}: ${bytes(size)}`;
    segment.onclick = () => selectByte(file, start);
  }
  file.cursor = add(strip, "span", "cursor");
}

$("h1").textContent = model.files[0].name;
$("#totals").textContent = model.totals;
$("#error").textContent = model.error;
$("#error").hidden = !model.error;
$("#map").classList.toggle("several", model.files.length > 1);
for (const [kind, size, share] of model.legend) {
  const item = add($("#legend"), "li");
  add(item, "i", kind);
  add(item, "span", "", KINDS[kind]);
  add(item, "small", "", `${size}, ${share < 0.001 ? "<0.1" : (100 * share).toFixed(1)}%`);
}
for (const file of model.files) {
  grow(file);
  chart(file);
  draw(file.root, $("#tree"));
}
setOpen(model.files[0].root, true);

$("#tree").onclick = (event) => {
  const node = event.target.closest(".row")?.node;
  if (!node) return;
  setOpen(node, !isOpen(node) || (node !== selected && !event.target.matches(".twist")));
  select(node);
};
$("#tree").onkeydown = (event) => {
  const visible = [...$("#tree").querySelectorAll(".row")].filter((row) => row.offsetParent).map((row) => row.node);
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) select(visible[visible.indexOf(selected) + step] ?? selected);
  else if (event.key === "ArrowLeft" && !isOpen(selected)) select(selected.parent ?? selected);
  else if (event.key === "ArrowLeft" || event.key === "ArrowRight") setOpen(selected, event.key === "ArrowRight");
  else return;
  event.preventDefault();
};
$("#hex").onclick = ({ target }) => target.dataset.offset && selectByte(shown, Number(target.dataset.offset));
$("#hex").onscroll = paint;
window.onresize = () => {
  layOut(shown);
  paint();
};
const fault = model.files.flatMap((file) => file.leaves).find((leaf) => leaf.kind === "fault");
select(fault?.node ?? model.files[0].root);
