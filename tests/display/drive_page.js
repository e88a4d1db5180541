// Use the page in the frame as a reader would, and note what it shows after each action.
"use strict";

addEventListener("load", async () => {
  const frame = document.querySelector("iframe").contentWindow;
  const page = frame.document;
  const seen = {};
  const rows = () => [...page.querySelectorAll(".ow-flow > li")];
  const title = (row) => row?.querySelector(".ow-title").textContent ?? null;
  const settle = () => new Promise((resolve) => setTimeout(resolve, 100));

  function note(action) {
    seen[action] = {
      shown: rows().filter((row) => row.offsetHeight > 0).map(title),
      open: rows().filter((row) => row.querySelector("details").open).map(title),
      focus: page.activeElement.id || title(page.activeElement.closest("li")),
      lit: [...new Set([...page.querySelectorAll(".lit")].map((path) => path.dataset.source))],
      count: page.getElementById("count").value,
      controls: page.querySelector(".controls").offsetHeight > 0,
      edges: frame.getComputedStyle(page.querySelector(".ow-flow path")).display !== "none",
    };
  }

  function set(id, value, event) {
    page.getElementById(id).value = value;
    page.getElementById(id).dispatchEvent(new frame.Event(event));
  }

  function press(...keys) {
    for (const key of keys) {
      page.activeElement.dispatchEvent(new frame.KeyboardEvent("keydown", { key, bubbles: true }));
    }
  }

  note("loaded");
  press("j", "j", "ArrowDown", "k");
  note("moved");
  press("/");
  note("slash");
  set("search", "MATMUL second", "input");
  press("Enter");
  note("searched");
  page.querySelectorAll(".strip a")[1].click();
  await settle();
  note("followed");
  set("only", ".ow-step", "change");
  set("order", "time", "change");
  note("sorted");
  set("only", "li", "change");
  set("order", "run", "change");
  rows()[2].dispatchEvent(new frame.MouseEvent("mouseover", { bubbles: true }));
  note("pointed");
  document.querySelector("pre").textContent = JSON.stringify(seen);
});
