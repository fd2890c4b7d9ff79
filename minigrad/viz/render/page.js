// Steps through the scenes that page.py wrote. Their texts are HTML, which it has made safe.
"use strict";

const get = (id) => document.getElementById(id);
const all = (selector, within) => [...within.querySelectorAll(selector)];
const { scenes, backward, fillsOfKinds } = JSON.parse(get("story").textContent);
const [picture, panel, slider] = ["picture", "panel", "slider"].map(get);
const svg = picture.querySelector("svg");
const [width, height] = [svg.width.baseVal.value, svg.height.baseVal.value];
const last = scenes.length - 1;
const SMALLEST = 0.55; // of the picture's own size, below which its words cannot be read
let now = 0;
let isZoomed = null; // until the viewer chooses

// Reading the picture

function read(element) {
  const title = element.querySelector("title");
  title.remove(); // or it would show as a tooltip
  element.dataset.name = title.textContent;
  // A box's first line is its name, which may start with anything.
  const lines = all("text", element).slice(element.matches(".node") ? 1 : 0);
  const gradients = lines.filter((line) => /^(∇|‖∇‖)/.test(line.textContent));
  for (const line of gradients) line.classList.add("gradient");
  return { element, name: title.textContent, hasGradient: gradients.length > 0 };
}

const nodes = all(".node", svg).map(read);
const edges = all(".edge", svg).map(read);
const frameOf = (name) => name.replace(/_\d+$/, "");
const isShare = (name) => name.startsWith("share");

for (const { element, hasGradient } of nodes) {
  const shape = element.querySelector("path, polygon, ellipse");
  shape?.classList.add("shape");
  if (hasGradient && !fillsOfKinds.includes(shape?.getAttribute("fill"))) {
    element.classList.add("coloured");
  }
}
for (const edge of edges) {
  [edge.tail, edge.head] = edge.name.split("->").map((end) => end.split(":")[0]);
  edge.isReturning = edge.element.querySelector("path")?.getAttribute("stroke") === backward;
  edge.element.querySelector("path + polygon")?.classList.add("head");
}
const returning = new Set(edges.filter((x) => x.isReturning).map((x) => `${x.tail}->${x.head}`));

// The first scene in which each box is computed, and in which the gradient reaches it.
const [computedAt, reachedAt] = [new Map(), new Map()];
scenes.forEach((scene, index) => {
  const firsts = scene.isBackward ? reachedAt : computedAt;
  for (const name of scene.boxes.flatMap((box) => [box, frameOf(box)])) {
    if (!firsts.has(name)) firsts.set(name, index);
  }
});
const losses = scenes.findLast((scene) => !scene.isBackward)?.boxes ?? [];
const isComputed = (name) => (computedAt.get(name) ?? 0) <= now;
const isReached = (name) => (reachedAt.get(name) ?? last) <= now;
const sendsGradient = (name) =>
  reachedAt.get(name) <= now || losses.includes(name) || !computedAt.has(name);

// Showing a scene

function mark(element, classes) {
  for (const [name, isOn] of Object.entries(classes)) element.classList.toggle(name, isOn);
}

function light({ boxes, isBackward }) {
  for (const { element, name } of nodes) {
    mark(element, {
      lit: boxes.includes(name) && !isShare(name),
      dim: !isComputed(name),
      unreached: !isReached(name),
      hidden: isShare(name) && !isReached(name),
    });
  }
  for (const { element, tail, head, isReturning } of edges) {
    // Where no dashed arrow brings the gradient, it comes back along the solid one.
    const mayReverse = isBackward && !isReturning && !returning.has(`${head}->${tail}`);
    const reversed = mayReverse && boxes.includes(tail) && sendsGradient(head);
    mark(element, {
      lit: reversed || (isReturning === isBackward && boxes.includes(head)),
      reversed,
      dim: !isComputed(head),
      unreached: !isReached(isReturning ? head : tail),
      hidden: isReturning && !isReached(head),
    });
  }
}

const row = (cells, tag = "td") => `<tr>${cells.map((x) => `<${tag}>${x}</${tag}>`).join("")}</tr>`;

// A row for each weight: its gradient so far, and how this scene changed it.
function shareRows() {
  const rows = new Map();
  scenes.forEach((scene, index) => {
    for (const [symbol, added, total, fraction] of scene.shares) {
      if (!rows.has(symbol)) rows.set(symbol, { added: "", total: "0", before: 0, after: 0 });
      const share = rows.get(symbol);
      if (index < now) Object.assign(share, { total, before: fraction, after: fraction });
      if (index === now) Object.assign(share, { added, total, after: fraction });
    }
  });
  const part = (kind, size) => (size ? `<i class="${kind}" style="width: ${100 * size}%"></i>` : "");
  const lines = [...rows].map(([symbol, { added, total, before, after }]) => {
    const change = part(after < before ? "change lost" : "change", Math.abs(after - before));
    const bar = `<div class="bar">${part("before", Math.min(before, after))}${change}</div>`;
    return row([symbol, bar, added, total]);
  });
  return rows.size ? row(["", "gradient", "added", "so far"], "th") + lines.join("") : "";
}

function describe(scene) {
  get("pass").textContent = scene.isBackward ? "backward" : "forward";
  get("title").innerHTML = scene.title;
  get("equations").innerHTML = scene.equations.map((each) => `<div>${each}</div>`).join("");
  get("numbers").innerHTML = scene.numbers.map((each) => row(each)).join("");
  get("shares").innerHTML = scene.isBackward ? shareRows() : "";
  // The largest type that fits. If none does, the panel scrolls.
  for (const size of [1.1, 1, 0.9, 0.8, 0.7]) {
    panel.style.fontSize = `max(13px, ${size}rem)`;
    if (panel.scrollHeight <= panel.clientHeight) break;
  }
  panel.scrollTop = 0;
}

function scrollToLit(behavior) {
  const boxes = all(".node.lit", svg).map((each) => each.getBoundingClientRect());
  if (!boxes.length) return;
  const view = picture.getBoundingClientRect();
  const offset = (from, to) => {
    const [low, high] = [Math.min(...boxes.map((x) => x[from])), Math.max(...boxes.map((x) => x[to]))];
    const fits = high - low < view[to] - view[from];
    return ((fits ? low + high : boxes[0][from] + boxes[0][to]) - view[from] - view[to]) / 2;
  };
  picture.scrollBy({ left: offset("left", "right"), top: offset("top", "bottom"), behavior });
}

function show(index) {
  if (!scenes.length) return;
  now = Math.max(0, Math.min(index, last));
  slider.value = now;
  get("count").textContent = `${now + 1} / ${scenes.length}`;
  mark(document.body, { backward: scenes[now].isBackward });
  light(scenes[now]);
  describe(scenes[now]);
  scrollToLit(matchMedia("(prefers-reduced-motion)").matches ? "instant" : "smooth");
}

// Fitting the window

function wholeScale(beside) {
  mark(document.body, { beside });
  return Math.min((picture.offsetWidth - 2) / width, (picture.offsetHeight - 2) / height);
}

// The panel goes where it leaves the picture larger. One that is still too small is scrolled.
function fit() {
  const hasRoom = scenes.length > 0 && innerWidth > Math.max(innerHeight, 600);
  const whole = wholeScale(hasRoom && wholeScale(true) > wholeScale(false));
  const close = Math.max(0.9, innerHeight / 800, 1.5 * whole);
  const scale = (isZoomed ?? whole < SMALLEST) ? close : Math.min(whole, 2.5);
  svg.style.width = `${scale * width}px`;
  svg.style.height = `${scale * height}px`;
  get("zoom").textContent = scale === close ? "Whole" : "Zoom";
  show(now);
}

// The controls

const back = () => show(now - 1);
const next = () => show(now + 1);
function zoom() {
  isZoomed = get("zoom").textContent === "Zoom";
  fit();
}
const KEYS = {
  ArrowRight: next, ArrowDown: next, PageDown: next, " ": next, // a clicker sends PageDown
  ArrowLeft: back, ArrowUp: back, PageUp: back,
  Home: () => show(0), End: () => show(last), z: zoom, Z: zoom,
};

addEventListener("keydown", (event) => {
  const pressesButton = event.key === " " && event.target.matches("button");
  if (!KEYS[event.key] || pressesButton || event.ctrlKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  (event.key === " " && event.shiftKey ? back : KEYS[event.key])();
});
for (const [id, action] of Object.entries({ back, next, zoom })) {
  get(id).onclick = (event) => {
    action();
    if (event.detail) get(id).blur(); // after a mouse's click, space still means "next"
  };
}
slider.max = last;
slider.oninput = () => show(slider.valueAsNumber);
addEventListener("resize", fit);
mark(document.body, { still: !scenes.length });
fit();
