// The data that viewer.py wrote, as a tree of nodes. Each file also has `leaves`: its spans, in order.

const model = JSON.parse(document.getElementById("model").textContent);
const $ = (selector) => document.querySelector(selector);
const number = (n) => n.toLocaleString("en-US");
const counted = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const hex = (n, digits = 1) => n.toString(16).padStart(digits, "0");
const offsetText = (n) => `${n} (0x${hex(n)})`;
const indexOf = (node) => (/^\[\d+\]$/.test(node.step) && !node.tensor ? Number(node.step.slice(1, -1)) : NaN);
const nameOf = (node) => (node.tensor || !node.parent ? node.step : node.step.replace(/^\./, ""));

function add(parent, tag, className, text) {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  if (text !== undefined) element.textContent = text;
  return element;
}

const notify = (text) => ($("#notice").textContent = text);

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

// `size` counts the node's own bytes. It is less than `stop - start` if other fields lie between them.
function newNode(file, parent, step, meaning = "") {
  const node = {
    file, parent, step, meaning, children: [], start: Infinity, stop: 0, size: 0,
    kind: "", value: "", text: "", tensor: null, tensors: 0, lastTensor: null, open: false, sorted: false,
  };
  parent?.children.push(node);
  return node;
}

// The nodes from a root down to this one.
const lineage = (node) => (node ? [...lineage(node.parent), node] : []);

function pathOf(node) {
  if (node.tensor || !node.parent) return node.step;
  if (node.isMark) return pathOf(node.parent);
  return lineage(node).slice(1).map((ancestor) => ancestor.step).join("");
}

// In file order, but the items of a list by their index: a format may store them backwards.
function childrenOf(node) {
  if (!node.sorted) {
    const indexed = node.children.filter((child) => indexOf(child) >= 0).sort((a, b) => indexOf(a) - indexOf(b));
    let next = 0;
    node.children.sort((a, b) => a.start - b.start);
    node.children = node.children.map((child) => (indexOf(child) >= 0 ? indexed[next++] : child));
    node.sorted = true;
  }
  return node.children;
}

function claim(leaf, node) {
  leaf.node = node;
  for (let holder = node; holder; holder = holder.parent) {
    holder.start = Math.min(holder.start, leaf.start);
    holder.stop = Math.max(holder.stop, leaf.stop);
    holder.size += leaf.stop - leaf.start;
    if (node.tensor && holder !== node && holder.lastTensor !== node.tensor) {
      holder.tensors += 1;
      holder.lastTensor = node.tensor;
    }
  }
}

function tensorNode(file, parent, tensor, before, size) {
  const node = newNode(file, parent, tensor.name);
  const piece = size < tensor.size ? `, bytes ${number(before)} to ${number(before + size - 1)} of its ${number(tensor.size)}` : "";
  return Object.assign(node, { kind: "tensor", tensor, value: tensor.form + piece + (before ? "" : tensor.values) });
}

function grow(file) {
  file.root = Object.assign(newNode(file, null, file.name), { start: 0 });
  file.nodes = [file.root];
  for (const [parent, step, meaning] of file.fields) {
    file.nodes.push(newNode(file, file.nodes[parent], model.texts[step], model.texts[meaning]));
  }
  let position = 0;
  let fault = null;
  file.leaves = file.spans.map(([size, kind, field, value, extra, isShortened]) => {
    const leaf = { file, start: position, stop: (position += size), kind: model.texts[kind], node: file.nodes[field] };
    if (leaf.kind === "tensor") {
      tensors[value].leaves.push(leaf);
      claim(leaf, tensorNode(file, leaf.node, tensors[value], extra, size));
    } else if (leaf.kind === "fault") {
      fault = leaf;
    } else {
      // Punctuation has no value, and belongs to the structure around it.
      if (value !== undefined) Object.assign(leaf.node, { kind: leaf.kind, value: model.texts[value], text: model.texts[extra ?? 0] });
      if (isShortened || leaf.kind === "folded") model.isShortened = true;
      claim(leaf, leaf.node);
    }
    return leaf;
  });
  if (fault) {
    // Only the marked bytes are wrong, so a field that has others gets a child for them.
    const node = fault.node.size ? Object.assign(newNode(file, fault.node, "(fault)"), { isMark: true }) : fault.node;
    claim(fault, Object.assign(node, { kind: "fault", value: model.brief }));
    model.fault = fault;
  }
}

// A row of the list of all tensors, which also has those that are empty, share their bytes, or lie in no file.
function listed(tensor) {
  const own = tensor.leaves[0];
  const file = model.files[tensor.file] ?? own?.file ?? model.files[0];
  const node = tensorNode(file, allTensors, tensor, 0, tensor.size);
  const start = tensor.file === null || tensor.offset === null ? own?.start : tensor.offset;
  node.isPlaced = start !== undefined && start <= file.size;
  node.size = tensor.size;
  if (node.isPlaced) {
    const last = tensor.leaves.findLast((leaf) => leaf.file === file);
    Object.assign(node, { start, stop: Math.min(Math.max(start + tensor.size, last?.stop ?? 0), file.size) });
  }
  return node;
}

const NAME = /^\.(name|key|id)$/;
const FRAMING = /^\.(tag|length|reference|vtable|end|\(.*\))$/;
const isMissing = (node) => ["folded", "unread", "fault"].includes(node.kind);

function fieldsOf(node, but = null) {
  const fields = childrenOf(node).filter((child) => child !== but && child.kind !== "filler" && !FRAMING.test(child.step));
  return fields.slice(0, 4).map((child) => `${nameOf(child)}: ${summary(child)}`).join(", ").slice(0, 200);
}

// What a row shows after its name. For a closed structure: its name and value, its items, or its first fields.
function summary(node) {
  if (node.value || !node.parent) return node.value;
  if (node.kind && !node.tensors) {
    const own = node.children.reduce((size, child) => size - child.size, node.size);
    return counted(own, "byte") + (node.kind === "folded" ? " not shown" : "");
  }
  const children = childrenOf(node);
  const items = children.filter((child) => indexOf(child) >= 0);
  const member = (pattern) => !items.length && children.length <= 30 && children.find((child) => !child.tensor && pattern.test(child.step));
  const [name, value] = [member(NAME), member(/^\.value$/)];
  if (name?.value && value) {
    // A value that is a structure, such as a type, a count and the items, is shown by its last field.
    const isStructure = !value.value && !value.children.some((child) => indexOf(child) >= 0 || child.kind === "folded");
    return `${name.value} = ${summary((isStructure && childrenOf(value).at(-1)) || value)}`;
  }
  if (name?.value) return `${name.value} ${member(/^\.(op|(op_)?type)$/)?.value ?? ""}`.trim();
  if (node.tensors === 1) return node.lastTensor.name;
  if (node.tensors) return counted(node.tensors, "tensor");
  if (items.length) {
    // No count is stated of a list that the page does not hold whole.
    const isPart = children.some(isMissing) || indexOf(items.at(-1)) >= items.length || lineage(model.fault?.node).includes(node);
    if (!items.every((item) => item.value)) return isPart ? "" : counted(items.length, "item");
    const first = items.slice(0, 16).filter((item, index) => indexOf(item) === index && !isMissing(item));
    return `[${[...first.map((item) => item.value), ...(isPart || items.length > 16 ? ["..."] : [])].join(", ")}]`;
  }
  if (children.length === 1 && children[0].step === ".count" && children[0].value === "0") return "[]";
  return children.length > 30 ? "" : fieldsOf(node);
}

// A name or a key says little alone, so out of the tree it is shown with the fields beside it.
function summaryAlone(node) {
  if (node.tensor || !node.value || !NAME.test(node.step)) return summary(node);
  if (node.parent.children.some((child) => child.step === ".value")) return summary(node.parent);
  const others = fieldsOf(node.parent, node);
  return others ? `${node.value} (${others})` : node.value;
}

// Whether the byte at an offset, which `leaf` holds, is one of a node's.
function owns(node, leaf, offset) {
  if (node.parent === allTensors) {
    if (leaf.node.tensor === node.tensor) return true;
    // Bytes that it shares with another tensor, or that the fault has taken.
    return leaf.file === node.file && node.start <= offset && offset < Math.min(node.stop, node.start + node.size);
  }
  if (!node.parent) return false;
  let holder = leaf.node;
  while (holder && holder !== node) holder = holder.parent;
  return Boolean(holder);
}

const tensors = model.tensors.map(([name, form, values, file, offset, size]) => (
  { name, form: model.texts[form], values, file, offset, size, leaves: [] }
));
model.files.forEach(grow);
const allTensors = Object.assign(newNode(model.files[0], null, "All tensors"), { sorted: true, value: number(tensors.length) });
const listedTensors = tensors.map(listed);
const roots = [...(tensors.length ? [allTensors] : []), ...model.files.map((file) => file.root)];
