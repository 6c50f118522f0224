// The tree of fields. During a search, the matches take its place.

let matches = null;
let wanted = "";
const tree = new Scroller($("#tree"), drawNode);
const rowsOf = (node) => (node.open ? [node, ...childrenOf(node).flatMap(rowsOf)] : [node]);
const hasPlace = (node) => node !== allTensors && node.isPlaced !== false;

function drawNode(list, node) {
  const item = add(list, "li");
  const depth = matches ? 0 : lineage(node).length - 1;
  item.node = node;
  item.setAttribute("role", "treeitem");
  item.setAttribute("aria-level", depth + 1);
  if (node.children.length && !matches) item.setAttribute("aria-expanded", node.open);
  if (node === selected) {
    item.id = "selected";
    item.setAttribute("aria-selected", true);
  }
  const row = add(item, "div", "row");
  row.style.setProperty("--depth", depth);
  add(row, "span", "twist");
  add(row, "span", "name", matches ? pathOf(node) : nameOf(node));
  add(row, "span", `what ${node.kind || "filler"}`, matches ? excerpt(node) : summary(node));
  if (hasPlace(node)) {
    const range = add(row, "span", "range", `0x${hex(node.start)}`);
    if (node.stop > node.start + 1) add(range, "span", "last", `–0x${hex(node.stop - 1)}`);
  }
  if (node !== allTensors) add(row, "span", "bytes", `${number(node.size)} B`);
  return item;
}

// What a match shows: its value, or the part of a long text that matched.
function excerpt(node) {
  const at = node.text.toLowerCase().indexOf(wanted);
  return at > 20 ? `...${node.text.slice(at - 10, at + 120).replace(/\s+/g, " ")}` : summaryAlone(node);
}

function sortTensors(bySize) {
  allTensors.children = bySize ? listedTensors.toSorted((a, b) => b.size - a.size) : listedTensors;
}

function showInTree(node) {
  if (matches && !matches.includes(node)) search("");
  if (!matches) {
    const closed = lineage(node.parent).filter((ancestor) => !ancestor.open);
    for (const ancestor of closed) ancestor.open = true;
    if (closed.length) tree.set(roots.flatMap(rowsOf));
  }
  tree.reveal(tree.rows.indexOf(node));
  tree.paint();
}

function setOpen(node, open) {
  if (matches || !node.children.length) return;
  node.open = open;
  tree.set(roots.flatMap(rowsOf));
}

// Tensors by name first, then fields by name, value or path. One that is called exactly so leads.
function search(text) {
  wanted = text.trim().toLowerCase();
  const has = (candidate) => candidate.toLowerCase().includes(wanted);
  const isPath = /[.[]/.test(wanted);
  const fits = (node) => has(node.step) || has(node.value) || has(node.text) || (isPath && pathOf(node).toLowerCase().endsWith(wanted));
  matches = null;
  if (wanted) {
    const found = allTensors.children.filter((node) => has(node.step));
    // The match for a JSON key is its value.
    const fields = model.files.flatMap((file) => file.nodes.filter(fits));
    for (const node of new Set(fields.map((node) => (node.step === ".(key)" ? node.parent : node)))) found.push(node);
    const isExact = (node) => pathOf(node).toLowerCase() === wanted;
    matches = [...found.filter(isExact), ...found.filter((node) => !isExact(node))];
  } else {
    $("#search").value = "";
  }
  const total = `${counted(matches?.length ?? 0, "result")} among the names and values`;
  const rest = model.isShortened ? " in this page. It leaves out the ends of long lists and texts: make it with --all to search those." : ".";
  notify(matches ? total + rest : "");
  tree.set(matches ?? roots.flatMap(rowsOf));
}

$("#tree").onclick = ({ target }) => {
  const node = target.closest("li")?.node;
  if (!node) return;
  // The first click on an open row selects it, and only the next closes it.
  setOpen(node, !node.open || (node !== selected && !target.matches(".twist")));
  select(node);
};

$("#tree").onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || !tree.rows.length) return;
  const [here, page] = [tree.rows.indexOf(selected), tree.rowsInSight];
  const moves = { ArrowDown: here + 1, ArrowUp: here - 1, PageDown: here + page, PageUp: here - page, Home: 0, End: Infinity };
  let node = selected;
  if (event.key in moves) {
    node = tree.rows[Math.max(0, Math.min(moves[event.key], tree.rows.length - 1))];
  } else if (event.key === "Enter" || event.key === " ") {
    if (matches) search("");
    else setOpen(node, !node.open);
  } else if (event.key === "ArrowRight") {
    if (node.open) node = childrenOf(node)[0];
    else setOpen(node, true);
  } else if (event.key === "ArrowLeft") {
    if (node.open && !matches) setOpen(node, false);
    else node = node.parent ?? node;
  } else {
    return;
  }
  event.preventDefault();
  select(node);
};
