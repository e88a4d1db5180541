// Search, sorting, keys and lit edges. The page can be read without any of it.
"use strict";

const flow = document.querySelector(".ow-flow");
const rows = [...flow.children];
const [search, only, order, count] = ["search", "only", "order", "count"].map(
  (id) => document.getElementById(id),
);
const texts = new Map(rows.map((row) => [row, textOf(row)]));

// A row's own words, without those of the neighbours that it links to.
function textOf(row) {
  const parts = row.querySelectorAll(".ow-what > *, dd");
  const own = [...parts].filter((part) => !part.querySelector("a"));
  return own.map((part) => part.textContent).join("\n").toLowerCase();
}

function update() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of rows) {
    row.hidden = !(row.matches(only.value) && words.every((w) => texts.get(row).includes(w)));
  }
  const shown = rows.filter((row) => !row.hidden);
  const share = shown.reduce((sum, row) => sum + shareOf(row), 0);
  count.value = `${shown.length} of ${rows.length} rows, ${(100 * share).toFixed(1)}% of the time`;
  flow.classList.toggle("rearranged", order.value !== "run" || shown.length < rows.length);
}

function shareOf(row) {
  return Number(row.dataset.share ?? 0);
}

function sort() {
  const slowest = [...rows].sort((a, b) => shareOf(b) - shareOf(a));
  for (const row of order.value === "run" ? rows : slowest) flow.append(row);
  update();
}

// Light the edges that leave a row, and those that reach it as far as the row.
function light(row) {
  for (const path of flow.querySelectorAll(".lit")) path.classList.remove("lit");
  if (!row) return;
  const at = rows.indexOf(row);
  const linked = [...row.querySelectorAll("dd a")].map((a) => Number(a.hash.split("-")[1]));
  const spans = linked.filter((n) => n < at).map((source) => [source, at]);
  for (const [source, last] of [...spans, [at, linked.reduce((a, b) => Math.max(a, b), at)]]) {
    for (const crossed of rows.slice(source, last + 1)) {
      for (const path of crossed.querySelectorAll(`[data-source="${source}"]`)) {
        path.classList.add("lit");
      }
    }
  }
}

function reveal(hash) {
  const row = rows.find((row) => `#${row.id}` === hash);
  if (!row) return;
  if (row.hidden) {
    search.value = "";
    only.selectedIndex = 0;
    update();
  }
  row.querySelector("details").open = true;
  row.querySelector("summary").focus();
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  const typing = event.target === search;
  const shown = [...flow.children].filter((row) => !row.hidden);
  const at = shown.indexOf(event.target.closest("li"));
  const step = { ArrowDown: 1, ArrowUp: -1, j: 1, k: -1 }[event.key];
  if (event.key === "/" && !typing) {
    search.select();
  } else if (typing && (event.key === "Enter" || event.key === "ArrowDown")) {
    shown[0]?.querySelector("summary").focus();
  } else if (step && !typing && (at >= 0 || event.key === "j")) {
    shown[at + step]?.querySelector("summary").focus();
  } else {
    return;
  }
  event.preventDefault();
}

search.addEventListener("input", update);
only.addEventListener("change", update);
order.addEventListener("change", sort);
for (const kind of ["mouseover", "focusin"]) {
  flow.addEventListener(kind, (event) => light(event.target.closest("li")));
}
document.addEventListener("keydown", onKey);
// Following a link takes the focus away, so the row gets it afterwards.
document.addEventListener("click", (event) => setTimeout(reveal, 0, event.target.closest("a")?.hash));
addEventListener("hashchange", () => reveal(location.hash));
addEventListener("load", () => reveal(location.hash));
document.querySelector(".controls").hidden = false;
update();
