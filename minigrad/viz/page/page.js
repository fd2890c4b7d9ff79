// Steps through the scenes that document.py wrote. Their texts are HTML, which it has made safe.
"use strict";

const get = (id) => document.getElementById(id);
const all = (selector, within) => [...within.querySelectorAll(selector)];
const { scenes, hidden, smallestFont } = JSON.parse(get("story").textContent);
const [picture, panel, slider] = ["picture", "panel", "slider"].map(get);
const heading = document.querySelector("h1");
const svg = picture.querySelector("svg");
const { width, height } = svg.viewBox.baseVal;
const boxes = all(".node, .cluster", svg).map((each) => each.getBBox());
const heightOfBoxes = Math.max(...boxes.map((x) => x.y + x.height)) - Math.min(...boxes.map((x) => x.y));
const last = scenes.length - 1;
const LIGHTS = ["writes", "towards", "reads", "reversed"];
let now = 0;
let predicts = false; // whether each result is held back for one more press
let isHeldBack = false;
let wantsWhole = null; // until the viewer chooses, only the first scene shows the whole picture

// The picture's numbers

// Replaces a value by a question mark, and gives a function that puts it back or takes it out again.
function concealed(line, isHeading) {
  const words = line.lastElementChild ?? line;
  const value = words.textContent;
  const blank = isHeading ? value.replace(/= [^=]*$/, "= ?") : "?";
  return (isKnown) => (words.textContent = isKnown ? value : blank);
}

const secrets = Object.entries(hidden).filter(([id]) => get(id)).map(([id, secret]) => {
  const lines = all("text", get(id));
  const valueLine = lines[secret.valueLine];
  const showValue = valueLine && concealed(valueLine, secret.valueLine === 0);
  return { ...secret, element: get(id), showValue, gradients: lines.slice(secret.gradientLine) };
});

function reveal(upTo) {
  for (const { element, shownAt, valueAt, gradientAt, showValue, gradients } of secrets) {
    element.classList.toggle("hidden", shownAt > upTo);
    element.classList.toggle("uncomputed", valueAt > upTo);
    element.classList.toggle("unreached", gradientAt > upTo);
    for (const line of gradients) line.classList.toggle("hidden", gradientAt > upTo);
    showValue?.(valueAt <= upTo);
  }
}

// Showing a scene

function light({ lit }) {
  for (const element of all("g", svg)) element.classList.remove(...LIGHTS);
  for (const name of LIGHTS.toReversed()) {
    for (const element of lit[name].flatMap((id) => all(`#${id}, .${id}`, svg))) {
      element.classList.add(name);
      if (element.matches(".edge")) element.parentNode.append(element); // over those on its way
    }
  }
}

function describe({ part, title, equations, worked, result, operands, bars, notes }) {
  const answer = result && `<span id="result">${isHeldBack ? "= ?" : result}</span>`;
  const ending = (index) => (index < equations.length - 1 ? "" : ` <span>${worked}</span> ${answer}`);
  const bar = (index) => (bars.length ? `<i style="width: ${7 * bars[index]}em"></i>` : "");
  get("part").textContent = part;
  get("title").innerHTML = title;
  get("equations").innerHTML = equations.map((x, index) => `<div>${x}${ending(index)}</div>`).join("");
  get("operands").innerHTML = operands.map((x, index) => `<span>${x}${bar(index)}</span>`).join("");
  get("notes").innerHTML = notes.map((x) => `<span>${x}</span>`).join(" ");
  panel.scrollTop = 0;
}

// Moves the picture no further than it must to show what is lit, with some of what lies around it.
function follow(behavior) {
  const view = picture.getBoundingClientRect();
  function offset(from, to) {
    let moved = 0;
    function bringIntoView(selector, partOfRoom = 0) {
      const rects = all(selector, svg).map((each) => each.getBoundingClientRect());
      if (!rects.length) return;
      const toStart = Math.min(...rects.map((x) => x[from])) - view[from];
      const toEnd = Math.max(...rects.map((x) => x[to])) - view[to];
      const margin = Math.max(8, partOfRoom * (toStart - toEnd));
      const [low, high] = [toStart - margin, toEnd + margin].sort((a, b) => a - b);
      moved = Math.max(low, Math.min(moved, high));
    }
    bringIntoView(".reads, .writes, .towards", 1 / 3);
    bringIntoView(".node.writes, .towards"); // in case not all of that fits
    bringIntoView(".node, .cluster"); // so that no room goes to the margins
    return moved;
  }
  const left = picture.scrollLeft + offset("left", "right");
  picture.scrollTo({ left, top: picture.scrollTop + offset("top", "bottom"), behavior });
}

// From close by, the picture's smallest words are as large as the page's. After the first scene, the
// whole picture does without its heading.
function scalePicture() {
  const isWhole = wantsWhole ?? now === 0;
  const [wide, high] = now === 0 ? [width, height] : [width, heightOfBoxes + 24];
  const whole = Math.min(picture.clientWidth / wide, (picture.clientHeight - 1) / high, 2.5);
  const close = parseFloat(getComputedStyle(document.documentElement).fontSize) / smallestFont;
  const scale = isWhole ? whole : Math.max(close, whole);
  Object.assign(svg.style, { width: `${scale * width}px`, height: `${scale * height}px` });
  get("zoom").setAttribute("aria-pressed", isWhole);
}

function show(index, holdsBack = false) {
  if (!scenes.length) return scalePicture();
  now = Math.max(0, Math.min(index, last));
  const scene = scenes[now];
  isHeldBack = holdsBack && Boolean(scene.result);
  slider.value = now;
  get("count").textContent = `${now + 1} / ${scenes.length}`;
  document.body.classList.toggle("backward", scene.part === "Backward");
  reveal(isHeldBack ? now - 1 : now);
  light(scene);
  describe(scene);
  const before = svg.style.width;
  scalePicture();
  const glides = document.readyState === "complete" && svg.style.width === before;
  follow(glides && !matchMedia("(prefers-reduced-motion)").matches ? "smooth" : "instant");
  try {
    history.replaceState(null, "", `#${now + 1}${isHeldBack ? "?" : ""}`);
  } catch {
    // A page that a notebook holds as text has no address.
  }
}

// The panel is as high as its fullest scene needs, so that neither the type nor the picture jumps.
function fit() {
  const lengths = new Map(scenes.map((x) => [x, JSON.stringify({ ...x, lit: 0 }).length]));
  const fullest = scenes.toSorted((a, b) => lengths.get(b) - lengths.get(a)).slice(0, 300);
  const parts = [heading, panel];
  for (const part of parts) part.style.height = "";
  const heights = fullest.map((scene) => (describe(scene), parts.map((x) => x.offsetHeight)));
  parts.forEach((x, at) => (x.style.height = `${1 + Math.max(...heights.map((y) => y[at]))}px`));
  show(now, isHeldBack);
}

// The controls

const back = () => show(now - 1);
const next = () => (isHeldBack || now === last ? show(now) : show(now + 1, predicts));
function zoom() {
  wantsWhole = !(wantsWhole ?? now === 0);
  show(now, isHeldBack);
}
function predict() {
  predicts = !predicts;
  get("predict").setAttribute("aria-pressed", predicts);
  show(now, isHeldBack && predicts);
}
// In a scene that is too long for the panel, these keys first scroll to its end.
function scrollOr(direction, action) {
  const before = panel.scrollTop;
  panel.scrollTop += 0.8 * direction * panel.clientHeight;
  if (Math.abs(panel.scrollTop - before) < 2) action();
}
const [down, up] = [() => scrollOr(1, next), () => scrollOr(-1, back)];
const KEYS = {
  ArrowRight: next, " ": next, ArrowDown: down, PageDown: down, // a clicker sends PageDown
  ArrowLeft: back, ArrowUp: up, PageUp: up,
  Home: () => show(0), End: () => show(last), z: zoom, Z: zoom, p: predict, P: predict,
};

function followAddress() {
  const asks = location.hash.endsWith("?");
  if (asks && !predicts) get("predict").setAttribute("aria-pressed", (predicts = true));
  show((parseInt(location.hash.slice(1)) || 1) - 1, asks);
}

addEventListener("keydown", (event) => {
  const pressesButton = event.key === " " && event.target.matches("button");
  if (!KEYS[event.key] || pressesButton || event.ctrlKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  (event.key === " " && event.shiftKey ? back : KEYS[event.key])();
});
for (const [id, action] of Object.entries({ back, next, zoom, predict })) {
  get(id).onclick = (event) => {
    action();
    if (event.detail) get(id).blur(); // after a mouse's click, space still means "next"
  };
}
slider.max = last;
slider.oninput = () => show(slider.valueAsNumber, predicts);
addEventListener("resize", fit);
addEventListener("hashchange", followAddress);
document.body.classList.toggle("still", !scenes.length);
followAddress();
fit();
