// The viewer's controls. All state is this tab's own, and the shape that is named is the one drawn and downloaded.

import { Scene } from "./scene.js";

const $ = (id) => document.getElementById(id);
const shapes = [];  // Each is a card from the server, or for one of the command's files {name, number} until it is used.
let models, scene, thumbnails, shown, path;
let rounds = 0, waiting = 0, queue = Promise.resolve();

async function ask(call, values = {}, body) {
  const query = new URLSearchParams(Object.entries(values).map(([name, value]) => [name, JSON.stringify(value)]));
  const response = await fetch(`${call}?${query}`, { method: "POST", body }).catch(() => {
    throw new Error("the viewer's command has stopped, or the file is too large to send");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.headers.get("Content-Type").includes("json") ? response.json() : response.arrayBuffer();
}

const withModel = (call, values, body) => ask(call, { model: $("model").value, ...values }, body);

function number(id) {
  const input = $(id), whole = input.step === "any" ? "" : "whole ";
  if (input.validity.valid) return input.valueAsNumber;
  throw new Error(`${input.labels[0].textContent} must be a ${whole}number from ${input.min} to ${input.max}`);
}

// Makes the controls say what is on show, also after a failure.
function describe() {
  const here = shapes.indexOf(path?.from ?? shown?.card), towards = $("towards").value;
  $("shapes").replaceChildren(...shapes.map((card, i) => new Option(card.name, i)));
  $("towards").replaceChildren(...shapes.flatMap((card, i) => (i === here ? [] : [new Option(card.name, i)])));
  $("shapes").value = here;
  if (towards && Number(towards) !== here) $("towards").value = towards;
  $("towards").disabled = $("fraction").disabled = !shown || shapes.length < 2;
  for (const id of ["vary", "download", "mesh"]) $(id).disabled = !shown;
  $("up").disabled = !shown?.card.note;
  $("up").value = shown?.card.up ?? "";
  $("mesh").checked = Boolean(shown?.isMesh);
  $("fraction").value = path ? Math.max(0, path.frames.indexOf(shown.card)) / (path.frames.length - 1) : 0;
  $("name").textContent = shown?.card.name ?? "";
  $("status").textContent = shown ? [shown.size, shown.card.note].filter(Boolean).join("; ") : "";
  document.title = shown ? `${shown.card.name} · mlpcm-jax` : "mlpcm-jax";
}

// Jobs run in the order in which they were asked for.
function run(job) {
  waiting += 1;
  $("status").textContent = "Working…";
  queue = queue.then(async () => {
    try {
      $("error").hidden = true;
      await job();
    } catch (error) {
      $("error").textContent = error.message;
      $("error").hidden = false;
    }
    if (!--waiting) describe();
  });
}

async function draw(card, isMesh = shown?.isMesh ?? false) {
  const bytes = await ask("drawing", { key: card.key, as_mesh: isMesh });
  scene.show(bytes, isMesh);
  const size = isMesh ? `${(bytes.byteLength / 36).toLocaleString("en")} faces` : `${card.points.toLocaleString("en")} points`;
  shown = { card, isMesh, size };
}

async function loaded(card) {
  return card.key ? card : Object.assign(card, await withModel("given", { number: card.number }), { name: card.name });
}

function list(card) {
  if (shapes.includes(card)) return;
  const stem = card.name;
  for (let n = 2; shapes.some((other) => other.name === card.name); n++) card.name = `${stem}_${n}`;
  shapes.push(card);
}

async function choose(card, isMesh) {
  await draw(await loaded(card), isMesh);
  list(card);
  path = undefined;
  $("variations").replaceChildren();
}

async function generate() {
  const steps = $("steps").parentNode.hidden ? null : number("steps");
  const card = await withModel("sample", { label: $("label").value, seed: number("seed"), steps });
  await choose(shapes.find((other) => other.name === card.name && other.model === $("model").value) ?? { ...card, model: $("model").value });
}

function offerModel() {
  const { classes, steps } = models[$("model").selectedIndex];
  $("label").replaceChildren(new Option("any", ""), ...classes.map((name) => new Option(name)));
  $("label").parentNode.hidden = !classes.length;
  $("steps").parentNode.hidden = !steps;
}

async function vary() {
  const cards = await withModel("vary", { key: shown.card.key, strength: number("strength"), seed: rounds++ });
  const buttons = [];
  for (const [i, card] of cards.entries()) {
    thumbnails.camera = scene.camera;
    thumbnails.show(await ask("drawing", { key: card.key, as_mesh: false }), false);
    const button = document.createElement("button"), picture = button.appendChild(document.createElement("canvas"));
    picture.width = picture.height = thumbnails.canvas.width;
    picture.getContext("2d").drawImage(thumbnails.canvas, 0, 0);
    button.ariaLabel = `Variation ${i + 1}`;
    button.onclick = () => run(async () => {
      await choose(card);
      $("variations").replaceChildren(...buttons);
    });
    buttons.push(button);
  }
  $("variations").replaceChildren(...buttons);
}

async function interpolate(fraction) {
  const from = path?.from ?? shown.card, to = await loaded(shapes[$("towards").value]);
  const frames = path?.to === to ? path.frames : await withModel("interpolate", { key: from.key, towards: to.key });
  await draw(frames[Math.round(fraction * (frames.length - 1))]);
  path = { from, to, frames };
  $("variations").replaceChildren();
}

async function download() {
  const choice = $("format").value.split(" "), kind = choice.at(-1), isMesh = choice.length > 1;
  const bytes = await ask("download", { key: shown.card.key, kind, as_mesh: isMesh });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([bytes]));
  link.download = `${shown.card.name}${isMesh && kind === "ply" ? "_mesh" : ""}.${kind}`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

// Each job gets the control's value as it was then, as `describe` may set it back in the meantime.
function on(id, job) {
  $(id).onchange = ({ target: { value, checked, files } }) => {
    const file = files?.[0];
    if (files) $(id).value = "";
    run(() => job({ value, checked, file }));
  };
}

for (const id of ["label", "seed", "steps"]) on(id, generate);
on("model", () => (offerModel(), shown?.card.note ? undefined : generate()));
on("shapes", ({ value }) => choose(shapes[value]));
on("file", async ({ file }) => file && choose(await withModel("open", { name: file.name }, file), false));
on("mesh", ({ checked }) => draw(shown.card, checked));
on("up", async ({ value }) => {
  const { card } = shown;
  await choose(Object.assign(card, await withModel("turn", { key: card.key, up: value }), { name: card.name }));
});
on("fraction", ({ value }) => interpolate(value));
on("towards", () => path && interpolate($("fraction").value));
$("fraction").oninput = ({ target: { value } }) => path && !waiting && run(() => interpolate(value));
$("vary").onclick = () => run(vary);
$("download").onclick = () => run(download);

run(async () => {
  scene = new Scene($("scene")).follow();
  thumbnails = new Scene(Object.assign(document.createElement("canvas"), { width: 240, height: 240 }));
  const start = await ask("start");
  models = start.models;
  $("model").replaceChildren(...models.map(({ name }) => new Option(name)));
  offerModel();
  start.files.forEach((name, number) => list({ name, number }));
  await (shapes.length ? choose(shapes[0]) : generate());
});
