// Elements, figures in words, a sortable grid and a chart. Text only ever becomes a text node.

const PAGE_ROWS = 100;
const GAPLESS_BARS = 64;
// Okabe and Ito's palette, as in the plots.
const COLOURS = {
  "replica sync": "#7b5ea7", waiting: "#99999940",
  "fixed cost": "#999999", "forward lookup": "#0072b2", "backward lookup": "#56b4e9",
  prefetch: "#009e73", "forward communication": "#d55e00", "backward communication": "#e69f00",
  weights: "#0072b2", "optimizer state": "#56b4e9", cache: "#009e73", buffers: "#e69f00",
  margin: "#cc79a7",
};
const collator = new Intl.Collator("en", { numeric: true });

function el(tag, attributes, ...children) {
  const node = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

const button = (text, onclick) => el("button", { type: "button", onclick }, text);
const fact = (label, text) => el("p", {}, el("b", {}, `${label}: `), text);
const bullets = (items) => el("ul", {}, items.map((item) => el("li", {}, item)));
const numbers = (name, format, value) => ({ name, format, value });
const sum = (values) => values.reduce((a, b) => a + b, 0);
const upTo = (count) => [...Array(count).keys()];
const whole = new Intl.NumberFormat("en").format;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
// Anything below a picosecond is the rounding of a difference.
const ms = (value) =>
  value >= 1000 ? whole(Math.round(value)) : Math.abs(value) >= 1e-9 ? value.toPrecision(4) : "0";

function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, Math.abs(bytes))) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(2)} ${"KMGTP"[power - 1]}iB` : `${bytes} B`;
}

// Makes an element's buttons one stop for Tab, among which two arrow keys move.
const roving = (back, forward) => (event) => {
  const links = [...event.currentTarget.querySelectorAll("button")], at = links.indexOf(event.target);
  const to = links[{ [forward]: at + 1, [back]: at - 1, Home: 0, End: links.length - 1 }[event.key]];
  if (!to) return;
  event.preventDefault();
  for (const link of links) link.tabIndex = link === to ? 0 : -1;
  to.focus();
};

// A column has a `name` and gets its `value` from a row. One with a `format` holds numbers, and
// one with `choose` holds buttons. One with `lines` shows those, one above the other, and is sorted
// by its value. Rows that are `isFirst` stay on top in any order. Only a page of rows is in the
// document, which keeps it quick.
function grid(label, isChosen = () => false, isFirst = () => false) {
  let columns = [], rows = [], order = null, page = 0;
  const head = el("tr", { onkeydown: roving("ArrowLeft", "ArrowRight") });
  const body = el("tbody", { onkeydown: roving("ArrowUp", "ArrowDown") });
  const table = el("table", { "aria-label": label }, el("thead", {}, head), body);
  const box = el("div", { class: "grid", role: "group", "aria-label": label }, table);
  const shown = el("span", {});
  const back = button("Previous", () => turn(-1)), next = button("Next", () => turn(1));
  const pager = el("div", { class: "bar" }, back, next, shown);
  const side = (column) => (column.format ? "right" : null);

  function turn(by) {
    page += by;
    draw();
    if ((by > 0 ? next : back).disabled) (by > 0 ? back : next).focus();
  }

  function cell(column, row) {
    const value = column.value(row);
    const written = (one) => (one == null ? "" : (column.format ?? String)(one));
    const text = column.lines?.(row).map((one) => el("div", {}, written(one) || "-")) ?? written(value);
    const onclick = (event) => column.choose(row, event.target);
    const link = { type: "button", tabindex: -1, onclick };
    return el("td", { class: side(column) }, column.choose && value != null ? el("button", link, text) : text);
  }

  function mark() {
    [...body.children].forEach((tr, index) =>
      tr.setAttribute("aria-current", isChosen(rows[page * PAGE_ROWS + index])));
  }

  function draw() {
    const first = page * PAGE_ROWS, part = rows.slice(first, first + PAGE_ROWS);
    body.replaceChildren(...part.map((row) => el("tr", {}, columns.map((c) => cell(c, row)))));
    // Without a button to focus, the keyboard needs the box itself to scroll the rows.
    const link = body.querySelector("button");
    box.tabIndex = link ? -1 : 0;
    link?.setAttribute("tabindex", 0);
    shown.textContent = `${whole(first + 1)} to ${whole(first + part.length)} of ${whole(rows.length)}`;
    [back.disabled, next.disabled] = [!page, first + PAGE_ROWS >= rows.length];
    pager.hidden = rows.length <= PAGE_ROWS;
    box.scrollTop = 0;
    mark();
  }

  function sort(to) {
    [order, page] = [to, 0];
    const by = columns.find((column) => column.name === order?.name);
    const compare = by?.format ? (a, b) => (a ?? -1) - (b ?? -1)
      : (a, b) => collator.compare(a ?? "", b ?? "");
    if (by) rows.sort((a, b) => order.sign * compare(by.value(a), by.value(b)));
    rows.sort((a, b) => isFirst(b) - isFirst(a));
    columns.forEach((column, index) => head.children[index].setAttribute("aria-sort",
      column !== by ? "none" : order.sign > 0 ? "ascending" : "descending"));
    draw();
  }

  // The user's order stays for as long as its column does.
  function show(newColumns, newRows, usual = null) {
    [columns, rows] = [newColumns, [...newRows]];
    head.replaceChildren(...columns.map((column, index) => {
      const sign = () => (order?.name === column.name ? -order.sign : column.format ? -1 : 1);
      const resort = () => sort({ name: column.name, sign: sign(), own: true });
      return el("th", { scope: "col", class: side(column) },
        el("button", { type: "button", tabindex: index ? -1 : 0, onclick: resort }, column.name));
    }));
    sort(order?.own && columns.some((column) => column.name === order.name) ? order : usual);
  }

  return { node: el("div", {}, box, pager), show, mark, focus: () => body.querySelector("button")?.focus() };
}

function gridOf(label, columns, rows) {
  const made = grid(label);
  made.show(columns, rows);
  return made.node;
}

// Stacked bars, one for each rank, up to `top`. Each layer is one path, however many ranks it has.
function chart({ title, figure, layers, count, top, format, limit, choose }) {
  const gap = count > GAPLESS_BARS ? 0 : 0.08, floor = Array(count).fill(0);
  const y = (value) => 100 - (98 * value) / (top || 1);
  const bars = Object.entries(layers).map(([name, values]) => {
    const boxes = values.map((value, rank) =>
      `M${rank + gap} ${y(floor[rank])}V${y((floor[rank] += value))}h${1 - 2 * gap}V${y(floor[rank] - value)}z`);
    return el("path", { d: boxes.join(""), fill: COLOURS[name], "shape-rendering": "crispEdges" });
  });
  const line = limit && `M0 ${y(limit[0])}${limit.map((value) => `V${y(value)}h1`).join("")}`;
  const cursor = el("path", { class: "line chosen" });
  let chosen = null;
  const within = (rank) => Math.max(0, Math.min(count - 1, rank));
  const svg = el("svg", {
    class: "chart", viewBox: `0 0 ${count} 100`, preserveAspectRatio: "none", tabindex: 0,
    role: "slider", "aria-label": title, "aria-valuemin": 0, "aria-valuemax": count - 1,
    onclick(event) {
      const { left, width } = svg.getBoundingClientRect();
      choose(within(Math.floor((count * (event.clientX - left)) / width)));
    },
    onkeydown(event) {
      const at = chosen ?? -1;
      const to = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: count }[event.key];
      if (to === undefined) return;
      event.preventDefault();
      choose(within(to));
    },
  }, bars, line ? el("path", { class: "line limit", d: line }) : null, cursor);
  const keys = Object.keys(layers).map((name) =>
    el("span", { class: "key" }, el("i", { style: `background:${COLOURS[name]}` }), name));
  return {
    node: el("div", {}, fact(title, figure), el("div", { class: "axis footnote" }, `axis up to ${format(top)}`), svg,
      el("div", { class: "axis footnote" }, el("span", {}, "rank 0"), el("span", {}, `${count - 1}`)),
      el("p", {}, keys, limit ? el("span", { class: "key" }, "- - usable") : null)),
    mark(rank) {
      chosen = rank;
      svg.setAttribute("aria-valuenow", rank ?? 0);
      cursor.setAttribute("d", rank == null || rank >= count ? "" : `M${rank} 1h1V100h-1z`);
    },
  };
}
