// A pane of equal rows, of which only those in sight exist as elements.

const ROW_HEIGHT = 22;
const TALLEST = 8_000_000; // browsers cap the height of an element, so a longer list scrolls in larger steps

class Scroller {
  // `draw(parent, row)` adds the element of a row, and returns it.
  constructor(pane, draw) {
    Object.assign(this, { pane, draw, list: pane.firstElementChild, rows: [] });
    pane.addEventListener("scroll", () => this.painted !== pane.scrollTop && this.paint());
  }

  set(rows) {
    this.rows = rows;
    this.list.style.height = `${Math.min(rows.length * ROW_HEIGHT, TALLEST)}px`;
  }

  get rowsInSight() {
    return Math.max(1, Math.floor(this.pane.clientHeight / ROW_HEIGHT) - 1);
  }

  // How many pixels of rows pass for each pixel that the pane scrolls.
  get scale() {
    const [full, sight] = [this.rows.length * ROW_HEIGHT, this.pane.clientHeight];
    return full > TALLEST ? (full - sight) / (TALLEST - sight) : 1;
  }

  reveal(index) {
    const top = index * ROW_HEIGHT - this.pane.scrollTop * this.scale;
    if (top < 0 || top + ROW_HEIGHT > this.pane.clientHeight) {
      this.pane.scrollTop = (index * ROW_HEIGHT - this.pane.clientHeight / 3) / this.scale;
    }
  }

  paint() {
    const scrolled = (this.painted = this.pane.scrollTop);
    const top = scrolled * this.scale;
    const first = Math.max(0, Math.floor(top / ROW_HEIGHT) - 8);
    this.list.replaceChildren();
    this.rows.slice(first, first + this.rowsInSight + 18).forEach((row, index) => {
      this.draw(this.list, row).style.top = `${(first + index) * ROW_HEIGHT - top + scrolled}px`;
    });
  }
}
