// Steps through the scenes that page.py wrote. Their texts are HTML, which it has made safe.
"use strict";

const get = (id) => document.getElementById(id);
const all = (selector, within) => [...within.querySelectorAll(selector)];
const { scenes, backward, fillsOfKinds } = JSON.parse(get("story").textContent);
const [picture, panel, slider] = ["picture", "panel", "slider"].map(get);
const svg = picture.querySelector("svg");
const [width, height] = [svg.width.baseVal.value, svg.height.baseVal.value];
const last = scenes.length - 1;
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
    if (element.matches(".lit")) element.parentNode.append(element); // over those that share its way
  }
}

const row = (cells, tag = "td") => `<tr>${cells.map((x) => `<${tag}>${x}</${tag}>`).join("")}</tr>`;

// A row for each weight: its gradient so far, and how this scene changed it.
function shareRows(at) {
  const rows = new Map();
  scenes.forEach((scene, index) => {
    for (const [symbol, added, total, fraction] of scene.shares) {
      if (!rows.has(symbol)) rows.set(symbol, { added: "", total: "0", before: 0, after: 0 });
      const share = rows.get(symbol);
      if (index < at) Object.assign(share, { total, before: fraction, after: fraction });
      if (index === at) Object.assign(share, { added, total, after: fraction });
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

// Fills the panel in the largest type that fits, and gives its size. If none fits, it scrolls.
function describe(scene) {
  get("pass").textContent = scene.isBackward ? "backward" : "forward";
  get("title").innerHTML = scene.title;
  get("equations").innerHTML = scene.equations.map((each) => `<div>${each}</div>`).join("");
  get("numbers").innerHTML = scene.numbers.map((each) => row(each)).join("");
  get("shares").innerHTML = scene.isBackward ? shareRows(scenes.indexOf(scene)) : "";
  panel.scrollTop = 0;
  return [1, 0.9, 0.8, 0.75, 0.7, 0.65].find((size) => {
    panel.style.fontSize = `max(13px, ${size}rem)`;
    return panel.scrollHeight <= panel.clientHeight && panel.scrollWidth <= panel.clientWidth;
  });
}

// Moves the picture no further than it must to show the lit boxes and what lies around them.
function scrollToLit(behavior) {
  const boxes = all(".node.lit", svg).map((each) => each.getBoundingClientRect());
  if (!boxes.length) return;
  const view = picture.getBoundingClientRect();
  function offset(from, to) {
    const room = view[to] - view[from];
    let [low, high] = [Math.min(...boxes.map((x) => x[from])), Math.max(...boxes.map((x) => x[to]))];
    if (high - low > room) [low, high] = [boxes[0][from], boxes[0][to]];
    const margin = (room - (high - low)) / 3;
    return Math.min(low - margin - view[from], Math.max(0, high + margin - view[to]));
  }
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

// The scale below which the picture's words cannot be read. A large screen is seen from afar.
const smallest = () => Math.max(0.5, innerHeight / 1500);

// Puts the panel beside or under the picture, and gives the scale at which all of that fits.
function arrange([beside, percent]) {
  mark(document.body, { beside });
  document.body.style.setProperty("--panel", `${percent}%`);
  return Math.min((picture.offsetWidth - 2) / width, (picture.offsetHeight - 2) / height);
}

// One arrangement serves all scenes, so that the picture stays put. The wordiest ones decide it.
function bestArrangement() {
  const length = (scene) => JSON.stringify(scene).length;
  const wordiest = [...scenes].sort((a, b) => length(b) - length(a)).slice(0, 3);
  const choices = [22, 30, 38, 44, 50].map((percent) => [false, percent]);
  if (innerWidth > Math.max(innerHeight, 600)) choices.push([true, 32], [true, 40], [true, 48]);
  const merits = choices.map((choice) => {
    const whole = Math.min(arrange(choice), innerHeight / 700); // larger is no better
    const room = Math.min(picture.offsetWidth, picture.offsetHeight) / innerHeight;
    const overflowing = 0.3 + choice[1] / 500; // worse than any type, though more room helps
    const type = Math.min(...wordiest.map((scene) => describe(scene) ?? overflowing));
    const isWhole = whole >= smallest() || isZoomed === false;
    return type * (isWhole ? whole : smallest() * room);
  });
  return choices[merits.indexOf(Math.max(...merits))];
}

// A picture that would be too small as a whole is shown from close by, and scrolls.
function fit() {
  const whole = arrange(scenes.length ? bestArrangement() : [false, 0]);
  const close = Math.max(0.8, innerHeight / 1000, 1.4 * whole);
  const scale = (isZoomed ?? whole < smallest()) ? close : Math.min(whole, 2.5);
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
