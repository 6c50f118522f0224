// The selection, which every pane and the address follow, and the start of the page.

const KINDS = {
  tensor: "tensors", data: "other data", text: "text", size: "sizes and offsets", value: "other fields",
  filler: "padding, syntax or unused", folded: "fields not shown", unread: "not read because of the fault", fault: "fault",
};
let selected = null;
let selectedByte = null; // if the node was reached through one of its bytes

function select(node, offset = null) {
  if (!matches) notify("");
  show(node, offset);
  history.replaceState(null, "", `#${addressOf(node, offset)}`);
}

const nodeAt = (file, offset) => file.leaves[indexAt(file.leaves, offset)].node;
const selectByte = (file, offset) => select(nodeAt(file, offset), offset);

function show(node, offset = null) {
  [selected, selectedByte] = [node, offset];
  if (node !== allTensors) $("#file").selectedIndex = model.files.indexOf(node.file);
  showDetails(node, offset); // first, since its height decides which rows are in sight
  showInTree(node);
  showInMap(node);
  const sight = model.isCut && node.kind === "fault" ? node.stop : node.start;
  showInHex(node.file, hasPlace(node) ? (offset ?? sight) : null);
}

function showDetails(node, offset) {
  $("#path").textContent = pathOf(node);
  $("#value").textContent = node.kind === "text" && node.text.length > node.value.length ? node.text : summaryAlone(node);
  $("#value").className = node.kind;
  const byte = offset === null || offset === node.start ? "" : ` The byte at ${offsetText(offset)} is selected.`;
  $("#place").textContent = node.parent ? placeText(node) + byte : "Select a field or a byte to see what it means.";
  $("#meaning").replaceChildren();
  const holder = node.tensor && node.parent.meaning ? `In \`${pathOf(node.parent)}\`: ${node.parent.meaning}` : "";
  (holder || node.meaning).split("`").forEach((text, index) => add($("#meaning"), index % 2 ? "code" : "span", "", text));
}

function placeText(node) {
  const size = counted(node.size, "byte");
  if (!hasPlace(node)) return node.size ? `${size}, which lie in none of these files as they are.` : "It has no bytes.";
  const start = `offset ${offsetText(node.start)}`;
  const length = node.stop - node.start;
  if (!node.size) return `No bytes, at ${start} of ${node.file.name}.`;
  const range = `${length > 1 ? `from ${start} to ${offsetText(node.stop - 1)}` : `at ${start}`} of ${node.file.name}`;
  if (length > node.size) return `${size} in several places ${range}.`;
  if (length === node.size) return `${size} ${range}.`;
  const others = new Set(node.tensor.leaves.map((leaf) => leaf.file).filter((file) => file !== node.file));
  const rest = others.size ? `in ${[...others].map((file) => file.name).join(", ")}` : "not in this file";
  return `${size}, of which ${number(length)} lie ${range}. The rest is ${rest}.`;
}

// The address: `#tensor=NAME`, `#field=PATH` or `#offset=0x40`, the last two with `&file=NAME` if not in the entry.

function addressOf(node, offset) {
  if (node === allTensors) return "tensors";
  if (node.parent === allTensors) return new URLSearchParams({ tensor: node.step });
  const byte = offset ?? (node.tensor || node.isMark ? node.start : null);
  const place = byte === null ? { field: node.parent ? pathOf(node) : "" } : { offset: `0x${hex(byte)}` };
  return new URLSearchParams(node.file === model.files[0] ? place : { ...place, file: node.file.name });
}

// The node and the byte that an address names, or else a sentence on why it names none.
function resolved(address) {
  const file = address.has("file") ? model.files.find((each) => each.name === address.get("file")) : model.files[0];
  const [tensor, field, offset] = ["tensor", "field", "offset"].map((key) => address.get(key));
  const orElse = (node, problem) => (node ? { node } : { problem });
  if (!file) return { problem: `The model has no file "${address.get("file")}".` };
  if (offset !== null) {
    const byte = offsetIn(file, offset);
    return byte === null ? { problem: `There is no offset "${offset}". ${offsetRule(file)}` } : { node: nodeAt(file, byte), byte };
  }
  if (tensor !== null) return orElse(listedTensors.find((each) => each.step === tensor), `The model has no tensor "${tensor}".`);
  if (field !== null) {
    const node = file.nodes.find((each) => (each.parent ? pathOf(each) : "") === field);
    return orElse(node, `This page has no field "${field}" in ${file.name}.`);
  }
  if (address.has("tensors")) return orElse(tensors.length && allTensors, "The model has no tensors.");
  if (address.has("file")) return { node: file.root };
  return { problem: String(address) && "An address is #tensor=NAME, #field=PATH or #offset=0x40." };
}

function showAddress() {
  const { node, byte = null, problem = "" } = resolved(new URLSearchParams(location.hash.slice(1)));
  search("");
  notify(problem);
  show(node ?? model.fault?.node ?? model.files[model.named].root, byte);
}

const offsetRule = (file) => `Give an offset below ${offsetText(file.size)}, the size of ${file.name}.`;

// A decimal or hex offset, or null if it is none of the file's.
function offsetIn(file, text) {
  const plain = text.replace(/[\s,_]/g, "");
  return /^(\d+|0x[\da-f]+)$/i.test(plain) && Number(plain) < file.size ? Number(plain) : null;
}

$("#goto").oninput = ({ target }) => target.setCustomValidity("");
$("#goto").onkeydown = ({ key, target }) => {
  if (key !== "Enter") return;
  const file = model.files[$("#file").selectedIndex];
  const offset = offsetIn(file, target.value);
  if (offset !== null) return selectByte(file, offset);
  target.setCustomValidity(offsetRule(file));
  target.reportValidity();
};
$("#largest").onchange = ({ target }) => {
  sortTensors(target.checked);
  allTensors.open = true;
  search($("#search").value);
  if (!matches) select(allTensors);
  tree.paint();
};
$("#search").oninput = ({ target }) => {
  if (target.value && !target.value.trim()) return;
  search(target.value);
  if (!matches) return showInTree(selected);
  $("#tree").scrollTop = 0;
  tree.paint();
};
$("#search").onkeydown = (event) => {
  if (event.key === "Escape") {
    search("");
    showInTree(selected);
  } else if (matches?.length && (event.key === "Enter" || event.key === "ArrowDown")) {
    const next = matches.indexOf(selected) + (event.shiftKey ? matches.length - 1 : 1);
    select(matches[next % matches.length]);
    if (event.key === "ArrowDown") $("#tree").focus();
    event.preventDefault();
  }
};
document.onkeydown = (event) => {
  if (event.key !== "/" || event.target.matches("input")) return;
  event.preventDefault();
  $("#search").focus();
};
window.onhashchange = showAddress;
window.onresize = () => {
  drawMap();
  showInMap(selected);
  showInHex(shown.file, null);
  tree.paint();
};

$("h1").textContent = model.files[0].name;
for (const file of model.files) add($("#file"), "option", "", file.name);
$("#in").hidden = model.files.length < 2;
$("#order").hidden = tensors.length < 2;
$("#totals").textContent = model.totals;
$("#error").textContent = model.error;
$("#error").hidden = !model.error;
$("#error").onclick = () => model.fault && select(model.fault.node);
$("#tree").setAttribute("aria-activedescendant", "selected");
for (const [kind, size, share] of model.legend) {
  const item = add($("#legend"), "li");
  add(item, "i", kind);
  add(item, "span", "", KINDS[kind]);
  add(item, "small", "", `${size}, ${share < 0.001 ? "<0.1" : (100 * share).toFixed(1)}%`);
}
drawMap();
model.files[model.named].root.open = true;
showAddress();
