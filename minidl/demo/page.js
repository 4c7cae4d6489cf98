// Names from the run are only ever set as text, never as HTML.

const $ = (id) => document.getElementById(id);
const MOST_BARS = 10;
const pad = $("pad");
const pen = pad.getContext("2d", { willReadFrequently: true });

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function request(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The demo has stopped. Start it again with minidl demo.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const run = await request("run");
const [ground, ink] = run.hasDarkGround ? ["black", "white"] : ["white", "black"];

// Asking the model

let source = null; // "pad", a File, the number of a test image, or null
let isWaiting = false;
let isStale = false;

// One request is under way at a time. Whatever changes meanwhile goes into the next.
async function ask(newSource = source) {
  source = newSource;
  isStale = true;
  if (isWaiting) return;
  isWaiting = true;
  while (isStale) {
    isStale = false;
    await look().then(show, (error) => show({ problem: error.message }));
  }
  isWaiting = false;
}

async function look() {
  if (source === null) return {};
  const query = new URLSearchParams();
  if ($("target").value) query.set("target", $("target").value);
  if ($("drawing").checked) query.set("drawing", "");
  let body = source;
  if (typeof source === "number") {
    query.set("example", source);
    body = "";
  } else if (source === "pad") {
    body = padAsPng();
  } else if (source.size > run.mostBytes) {
    throw new Error(`The limit for a file is ${run.mostBytes / 2 ** 20} MiB. Scale the photo down first.`);
  }
  return request(`look?${query}`, { method: "POST", body });
}

// Showing its answer

const percent = (share) => `${(100 * share).toFixed(1)}%`;

function show({ problem = "", blank, probabilities = [], layers = [], ...pictures }) {
  const ranked = [...probabilities.keys()].sort((a, b) => probabilities[b] - probabilities[a]);
  const best = ranked.length ? `${run.classes[ranked[0]]} (${percent(probabilities[ranked[0]])})` : "";
  $("answer").textContent = blank ? "Blank: no ink was found" : best;
  $("problem").textContent = problem;
  for (const id of ["input", "gradient"]) {
    if (pictures[id]) $(id).src = pictures[id];
    else $(id).removeAttribute("src");
  }
  const listed = ranked.length > MOST_BARS ? ranked.slice(0, MOST_BARS) : [...probabilities.keys()];
  $("bars").replaceChildren(...listed.flatMap((label) => bar(run.classes[label], probabilities[label])));
  showLayers(layers);
}

function bar(name, share) {
  const track = element("div");
  track.style.setProperty("--share", percent(share));
  return [element("span", { title: name }, name), track, element("span", {}, percent(share))];
}

// The elements are kept from one answer to the next, so that the page does not jump while a picture loads.
function showLayers(layers) {
  const rows = $("layers").children;
  const figure = () => element("figure", {}, element("figcaption"), element("img", { alt: "Feature maps" }));
  while (rows.length > layers.length) rows[layers.length].remove();
  while (rows.length < layers.length) $("layers").append(element("div", {}, element("h3"), figure(), figure()));
  layers.forEach(({ title, before, after }, i) => {
    const [heading, left, right] = rows[i].children;
    heading.textContent = `Layer ${title}`;
    for (const [place, panel, words] of [[left, before, "Before"], [right, after, before ? "After" : "Output"]]) {
      place.hidden = !panel;
      if (!panel) continue;
      place.firstChild.textContent = `${words}: ${panel.caption}`;
      place.lastChild.src = panel.picture;
    }
  });
}

// The pad

let last = null; // the pointer that is drawing, and where it was

function wipe() {
  pen.fillStyle = ground;
  pen.fillRect(0, 0, pad.width, pad.height);
}

// At half its size, the ink is found in a fraction of the time. toBlob would wait until the browser is idle.
function padAsPng() {
  const copy = element("canvas", { width: pad.width / 2, height: pad.height / 2 });
  copy.getContext("2d", { willReadFrequently: true }).drawImage(pad, 0, 0, copy.width, copy.height);
  return Uint8Array.from(atob(copy.toDataURL().split(",")[1]), (letter) => letter.charCodeAt(0));
}

function placeOf(event) {
  const scale = pad.width / pad.clientWidth;
  return { pointer: event.pointerId, x: event.offsetX * scale, y: event.offsetY * scale };
}

function drawTo(event) {
  if (last?.pointer !== event.pointerId) return;
  const next = placeOf(event);
  Object.assign(pen, { strokeStyle: ink, lineWidth: 14, lineCap: "round" });
  pen.beginPath();
  pen.moveTo(last.x, last.y);
  pen.lineTo(next.x + 0.01, next.y); // a line of no length would draw no dot
  pen.stroke();
  last = next;
  ask("pad");
}

pad.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || !event.isPrimary) return;
  if (source !== "pad") wipe();
  pad.setPointerCapture(event.pointerId);
  last = placeOf(event);
  drawTo(event);
});
pad.addEventListener("pointermove", drawTo);
pad.addEventListener("lostpointercapture", (event) => {
  if (last?.pointer === event.pointerId) last = null;
});

// Photos and test images

async function choose(newSource, picture) {
  wipe();
  ask(newSource);
  const bitmap = await createImageBitmap(picture).catch(() => null); // the browser may lack a format that minidl reads
  if (!bitmap || source !== newSource) return;
  const scale = pad.width / Math.max(bitmap.width, bitmap.height);
  const [width, height] = [bitmap.width * scale, bitmap.height * scale];
  pen.fillStyle = "#999"; // both dark and light ink show on it
  pen.fillRect(0, 0, pad.width, pad.height);
  pen.drawImage(bitmap, (pad.width - width) / 2, (pad.height - height) / 2, width, height);
}

function takeFile([file]) {
  if (file) choose(file, file);
}

function thumbnail({ picture, label }, number) {
  const image = element("img", { src: picture, alt: run.classes[label] });
  return element("button", { title: run.classes[label], onclick: () => choose(number, image) }, image);
}

addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  takeFile(event.dataTransfer.files);
});
$("open").onclick = () => $("file").click();
$("file").onchange = () => {
  takeFile($("file").files);
  $("file").value = ""; // so that the same file can be opened again
};
$("clear").onclick = () => {
  wipe();
  ask(null);
};
$("target").onchange = $("drawing").onchange = () => ask();

wipe();
$("title").textContent = run.title;
$("drawing").checked = run.isHandwriting;
run.classes.forEach((name, label) => $("target").add(new Option(name, label)));
request("examples").then(
  (examples) => $("examples").replaceChildren(...examples.map(thumbnail)),
  (error) => ($("examples").textContent = `There are none: ${error.message}`),
);
