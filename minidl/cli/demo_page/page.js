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

// Asking the model

let run = null; // what the server last said of its run
let source = null; // {isPad}, {file}, {example, label}, or null. Each new input is a new object
let isWaiting = false;
let isStale = false;
let retry;

async function request(path, options) {
  const response = await fetch(path, options).catch(() => {
    clearTimeout(retry);
    retry = setTimeout(ask, 1000);
    throw new Error(`The demo has stopped, or moved. To go on here, run: minidl demo RUN --port ${location.port || 80}`);
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// One request is under way at a time. Whatever changes meanwhile goes into the next.
async function ask() {
  isStale = true;
  if (isWaiting) return;
  isWaiting = true;
  while (isStale) {
    isStale = false;
    const asked = source;
    const patience = setTimeout(showWaiting, 500);
    const result = await look(asked).catch((error) => ({ problem: error.message }));
    clearTimeout(patience);
    if (source === asked) show(result);
  }
  isWaiting = false;
}

async function look(asked) {
  const latest = await request("run");
  if (latest.id !== run?.id) takeUp(latest);
  if (source === null || source !== asked) return {};
  const { file, example } = source;
  if (file?.size > run.mostBytes) {
    throw new Error(`${file.name} is over the limit of ${run.mostBytes / 2 ** 20} MiB. Scale the photo down first.`);
  }
  const query = new URLSearchParams();
  if ($("target").value) query.set("target", $("target").value);
  if ($("drawing").checked) query.set("drawing", "");
  if (file) query.set("name", file.name);
  if (example !== undefined) query.set("example", example);
  return request(`look?${query}`, { method: "POST", body: file ?? padAsPng() });
}

// The server may have been restarted with another run. A drawing stays, if it is on the right ground.
function takeUp(latest) {
  const mustClear = latest.hasDarkGround !== run?.hasDarkGround || source?.example !== undefined;
  run = latest;
  $("title").textContent = run.title;
  $("drawing").checked = run.isHandwriting;
  const choices = run.classes.map((name, label) => new Option(name, label));
  $("target").replaceChildren(new Option("the likeliest class", ""), ...choices);
  $("examples").textContent = "Loading…";
  request("examples").then(
    (examples) => $("examples").replaceChildren(...examples.map(thumbnail)),
    (error) => ($("examples").textContent = `There are none: ${error.message}`),
  );
  if (mustClear) start(null);
}

function start(newSource) {
  source = newSource;
  last = null;
  fillPad(run?.hasDarkGround ? "black" : "white");
  $("examples").querySelectorAll("button").forEach((button, i) => (button.ariaPressed = i === source?.example));
  showWaiting();
  ask();
}

// Showing its answer

const percent = (share) => `${(100 * share).toFixed(1)}%`;
const showWaiting = () => show({ words: source ? "Waiting for the model…" : "" });

function show({ words = "", problem = "", probabilities = [], layers = [], ...pictures }) {
  const ranked = [...probabilities.keys()].sort((a, b) => probabilities[b] - probabilities[a]);
  $("answer").textContent = ranked.length ? `${run.classes[ranked[0]]} (${percent(probabilities[ranked[0]])})` : words;
  $("truth").textContent = source?.label === undefined ? "" : `True class: ${run.classes[source.label]}`;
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

function fillPad(colour) {
  pen.fillStyle = colour;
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
  Object.assign(pen, { strokeStyle: run.hasDarkGround ? "white" : "black", lineWidth: 14, lineCap: "round" });
  pen.beginPath();
  pen.moveTo(last.x, last.y);
  pen.lineTo(next.x + 0.01, next.y); // a line of no length would draw no dot
  pen.stroke();
  last = next;
  ask();
}

pad.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || !event.isPrimary || !run) return;
  if (!source?.isPad) start({ isPad: true });
  pad.setPointerCapture(event.pointerId);
  last = placeOf(event);
  drawTo(event);
});
pad.addEventListener("pointermove", drawTo);
// Otherwise a quick stroke starts an unseen fling, and the next tap only stops that.
pad.addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
pad.addEventListener("lostpointercapture", (event) => {
  if (last?.pointer === event.pointerId) last = null;
});

// Photos and test images

async function choose(newSource, picture) {
  start(newSource);
  const bitmap = await createImageBitmap(picture).catch(() => null); // the browser may lack a format that minidl reads
  if (!bitmap || source !== newSource) return;
  const scale = pad.width / Math.max(bitmap.width, bitmap.height);
  const [width, height] = [bitmap.width * scale, bitmap.height * scale];
  fillPad("#999"); // both dark and light ink show on it
  pen.drawImage(bitmap, (pad.width - width) / 2, (pad.height - height) / 2, width, height);
}

function takeFile([file]) {
  if (file) choose({ file }, file);
}

function thumbnail({ picture, label }, example) {
  const image = element("img", { src: picture, alt: run.classes[label] });
  return element("button", { title: run.classes[label], onclick: () => choose({ example, label }, image) }, image);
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
$("clear").onclick = () => start(null);
$("target").onchange = $("drawing").onchange = ask;
ask();
