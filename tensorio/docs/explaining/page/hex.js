// The bytes of the selected node's file. The page holds only some of them; one row stands for each stretch of the rest.

const hexView = new Scroller($("#hex"), drawBytes);
let shown = { file: null, width: 0 };

function hexRows(file, width) {
  const rows = [];
  let end = 0;
  for (const [first, encoded] of file.runs) {
    const run = atob(encoded);
    if (first > end) rows.push({ start: end, skipped: first - end });
    for (let at = 0; at < run.length; at += width) rows.push({ start: first + at, text: run.slice(at, at + width) });
    end = first + run.length;
  }
  // A cut has no bytes of its own to be seen by.
  if (model.fault?.file === file && model.fault.stop === file.size) rows.push({ start: file.size, isEnd: true });
  return rows;
}

function showInHex(file, offset) {
  const width = $("#hex").clientWidth < 600 ? 8 : 16;
  if (shown.file !== file || shown.width !== width) {
    shown = { file, width };
    hexView.set(hexRows(file, width));
    $("#rows").style.setProperty("--width", width);
  }
  if (offset !== null) hexView.reveal(indexAt(hexView.rows, offset));
  hexView.paint();
}

function drawBytes(list, row) {
  const line = add(list, "div", "line");
  add(line, "span", "offset", hex(row.start, Math.max(4, hex(shown.file.size).length)));
  if (row.isEnd) {
    add(line, "span", "end fault", "The file ends here.");
  } else if (row.skipped) {
    const gap = cell(line, row.start, `⋯ ${number(row.skipped)} more bytes`);
    gap.classList.add("skipped");
    gap.title = "This page does not hold these bytes.";
  } else {
    const [codes, characters] = [add(line, "span", "codes"), add(line, "span", "characters")];
    [...row.text].forEach((character, column) => {
      const code = character.charCodeAt(0);
      cell(codes, row.start + column, hex(code, 2));
      cell(characters, row.start + column, code >= 32 && code < 127 ? character : "·");
    });
  }
  return line;
}

function cell(parent, offset, text) {
  const leaf = shown.file.leaves[indexAt(shown.file.leaves, offset)];
  const element = add(parent, "span", leaf.kind, text);
  element.dataset.offset = offset;
  element.classList.toggle("first", offset === leaf.start);
  element.classList.toggle("on", owns(selected, leaf, offset));
  element.classList.toggle("here", offset === selectedByte);
  return element;
}

$("#hex").onclick = ({ target }) => target.dataset.offset && selectByte(shown.file, Number(target.dataset.offset));
