// Reviewing a run. The corrections are a list of actions; the state is always the run's own with that list played on it.
// All text goes in through textContent and attributes, so a name is never markup.
"use strict";

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("run").textContent);
const COUNT = run.file.length;
const OUTLIER = -1;
const JUNK = -2;
const PAGE = 200; // photos that a class shows at a time
const ANCHORS = 3; // typical photos that are labelled too, when photos are moved into a class that has no label
const STORAGE = `gcd-review-${run.id}`;

const pathOf = (row) => run.folders[run.folder[row]] + run.file[row];
const keyOf = (name) => name.normalize("NFC").trim().toLowerCase();
const hints = new Map(run.classes.map((card) => [card.id, card]));
const frames = new Int32Array(COUNT);
run.standIn.forEach((row) => frames[row]++);

// The state. A burst is one photo: only the row that stands for it is ever moved.

function initialState() {
  const state = { place: Int32Array.from(run.cluster), fixed: new Uint8Array(COUNT), touched: new Uint8Array(COUNT), names: [] };
  run.classes.forEach((card) => (state.names[card.id] = card.name));
  run.outliers.forEach((row) => (state.place[row] = OUTLIER));
  run.labelled.forEach((row) => (state.fixed[run.standIn[row]] = 1));
  for (const row of run.marked) {
    state.place[run.standIn[row]] = JUNK;
    state.fixed[run.standIn[row]] = 1;
  }
  return state;
}

function members(state, place) {
  const rows = [];
  for (let row = 0; row < COUNT; row++) {
    if (state.place[row] === place && frames[row]) rows.push(row);
  }
  return rows;
}

function put(state, rows, place) {
  for (const row of rows) {
    state.place[row] = place;
    state.fixed[row] = state.touched[row] = 1;
  }
}

function findClass(state, name) {
  return state.names.findIndex((other) => other !== undefined && keyOf(other) === keyOf(name));
}

// The class of that name, which is made if there is none.
function classFor(state, name) {
  if (keyOf(name) === run.junkLabel) return JUNK;
  const found = findClass(state, name);
  return found >= 0 ? found : state.names.push(name) - 1;
}

const ACTIONS = {
  move(state, { rows, name }) {
    const place = classFor(state, name);
    const there = members(state, place);
    if (!there.some((row) => state.fixed[row])) {
      const typical = (hints.get(place)?.typical ?? []).filter((row) => there.includes(row));
      put(state, typical.slice(0, ANCHORS), place);
    }
    put(state, rows, place);
  },
  confirm(state, { rows }) {
    rows.filter((row) => state.place[row] !== OUTLIER).forEach((row) => put(state, [row], state.place[row]));
  },
  accept(state, { place }) {
    put(state, members(state, place), place);
  },
  // To another class's name, this merges the two.
  rename(state, { place, name }) {
    const other = keyOf(name) === run.junkLabel ? JUNK : findClass(state, name);
    if (other === -1 || other === place) {
      state.names[place] = name;
      put(state, members(state, place), place);
    } else {
      put(state, [...members(state, place), ...members(state, other)], other);
      delete state.names[place];
    }
  },
  split(state, { place, rows, name }) {
    put(state, members(state, place), place);
    put(state, rows, classFor(state, name));
  },
};

function play(actions) {
  const state = initialState();
  actions.forEach((action) => ACTIONS[action.kind](state, action));
  return state;
}

function storedActions() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE)) ?? [];
  } catch {
    return [];
  }
}

const actions = storedActions();
let state = play(actions);
let isStored = true;

function changed() {
  try {
    localStorage.setItem(STORAGE, JSON.stringify(actions));
    isStored = true;
  } catch {
    isStored = false;
  }
  selected.clear();
  draw();
}

function act(action) {
  actions.push(action);
  ACTIONS[action.kind](state, action);
  changed();
}

function undo() {
  actions.pop();
  state = play(actions);
  changed();
}

// Saving

function cell(text) {
  const safe = /^'*[=+\-@\t\r]/.test(text) ? `'${text}` : text; // or a spreadsheet would run it
  return `"${safe.replaceAll('"', '""')}"`;
}

// A byte of a file's name that is not UTF-8 arrives as a lone surrogate, and has to leave as that byte.
function asBytes(text) {
  return text.split(/([\udc80-\udcff])/u).map((part, i) => (i % 2 ? Uint8Array.of(part.charCodeAt(0) - 0xdc00) : part));
}

function save() {
  const nameOf = (place) => (place === JUNK ? run.junkLabel : state.names[place]);
  const labels = new Map(run.junk.map((path) => [path, run.junkLabel]));
  const earlier = new Set([...run.labelled, ...run.marked]);
  for (let row = 0; row < COUNT; row++) {
    const standIn = run.standIn[row];
    if (state.touched[standIn] || earlier.has(row)) labels.set(pathOf(row), nameOf(state.place[standIn]));
  }
  const lines = [...labels].map(([path, name]) => `${cell(path)},${cell(name)}\r\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(asBytes(`\ufeffpath,label\r\n${lines.join("")}`), { type: "text/csv" }));
  link.download = "labels.csv";
  link.click();
}

// Drawing

const selected = new Set();
const opened = new Map(); // how many of its photos a class shows, once it has been opened
const thumbnails = new Map([...document.querySelectorAll("figure[data-row]")].map((f) => [+f.dataset.row, f.firstChild.src]));
const drawn = new WeakMap(); // what each card shows, so that only those that change are drawn again
let lastClicked = null;

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function fileAddress(row) {
  const path = pathOf(row).startsWith("/") ? pathOf(row) : `/${pathOf(row).replaceAll("\\", "/")}`;
  const encode = (part) => (typeof part === "string" ? encodeURI(part).replace(/[#?]/g, encodeURIComponent) : `%${part[0].toString(16)}`);
  return `file://${asBytes(path).map(encode).join("")}`;
}

function figure(row, withName) {
  const place = state.place[row];
  const caption = state.fixed[row] ? "✓" : place === OUTLIER ? "?" : `${run.confidence[row]}%`;
  const element = make("figure", { title: pathOf(row), tabIndex: -1, role: "checkbox", ariaChecked: selected.has(row) });
  element.dataset.row = row;
  const image = make("img", { loading: "lazy", decoding: "async", alt: run.file[row] });
  image.src = thumbnails.get(row) || run.previews[row] || fileAddress(row);
  element.append(image, make("button", { className: "enlarge", tabIndex: -1, ariaLabel: "Enlarge" }, "⤢"));
  if (frames[row] > 1) element.append(make("span", { className: "frames" }, `×${frames[row]}`));
  element.append(make("figcaption", {}, withName ? `${caption} ${state.names[place] ?? run.junkLabel}` : caption));
  return element;
}

function strip(title, rows, withName = false) {
  if (!rows.length) return "";
  const figures = rows.map((row) => figure(row, withName));
  figures[0].tabIndex = 0;
  return make("div", {}, title && make("h4", {}, title), make("div", { className: "strip" }, ...figures));
}

function button(label, onclick, disabled = false) {
  return make("button", { onclick, disabled }, label);
}

// The selected photos of the class, or else the half that differs most.
function splitClass(place) {
  const rows = members(state, place);
  const chosen = rows.filter((row) => selected.has(row));
  const part = chosen.length ? chosen : rows.filter((row) => run.half[row] && run.cluster[row] === place);
  const leaving = part.length && part.length < rows.length ? part : rows.slice(-1);
  ask(`Name the ${leaving.length} of ${rows.length} photos that leave:`, `${state.names[place]} 2`, (name) =>
    act({ kind: "split", place, rows: leaving, name }),
  );
}

function classButtons(place, rows) {
  const rename = (name) => act({ kind: "rename", place, name });
  const close = state.names[hints.get(place)?.close] ?? "";
  return [
    button("Accept", () => act({ kind: "accept", place }), rows.every((row) => state.fixed[row])),
    button("Rename…", () => ask("Accept these photos under the name:", state.names[place], rename)),
    button("Merge…", () => ask("Accept these photos and those of another class, as that class:", close, rename)),
    button("Split…", () => splitClass(place), rows.length < 2),
  ];
}

function photoStrips(place, rows) {
  const hint = hints.get(place);
  if (opened.has(place)) {
    const doubtfulFirst = rows.toSorted((a, b) => state.fixed[a] - state.fixed[b] || run.confidence[a] - run.confidence[b]);
    return [strip("Most doubtful first", doubtfulFirst.slice(0, opened.get(place)))];
  }
  const stayed = (row) => state.place[row] === place;
  const [typical, doubtful] = [hint?.typical ?? [], hint?.doubtful ?? []].map((part) => part.filter(stayed));
  const arrived = rows.filter((row) => place < 0 || run.cluster[row] !== place).slice(0, 24);
  const labelled = typical.length || arrived.length ? [] : rows.filter((row) => !doubtful.includes(row)).slice(0, 6);
  return [strip("Most typical", typical), strip("Most doubtful", doubtful), strip(hint ? "Moved here" : "", arrived), strip("", labelled)];
}

function drawCard(card, place, rows) {
  const content = JSON.stringify([state.names[place], opened.get(place), rows, rows.map((row) => state.fixed[row])]);
  if (drawn.get(card) === content) return;
  drawn.set(card, content);
  card.hidden = place !== OUTLIER && !rows.length;

  const fixed = rows.filter((row) => state.fixed[row]).length;
  const summary = card.querySelector("p");
  summary.dataset.words ??= summary.textContent.split(" · ").slice(1).join(" · ");
  const parts = [`${rows.length.toLocaleString("en")} photo${rows.length === 1 ? "" : "s"}`];
  if (place === OUTLIER) parts[0] += " that seem to belong to no class";
  if (place >= 0 && fixed) parts[0] += `, ${fixed.toLocaleString("en")} labelled`;
  summary.textContent = [...parts, summary.dataset.words].filter(Boolean).join(" · ");
  if (place >= 0) card.querySelector("h3").textContent = state.names[place] ?? "";

  const strips = make("div", { className: "strips" }, ...photoStrips(place, rows));
  const showing = strips.querySelectorAll("figure").length;
  const show = (count) => () => {
    count ? opened.set(place, count) : opened.delete(place);
    draw();
  };
  const buttons = place >= 0 ? classButtons(place, rows) : [];
  if (showing < rows.length) buttons.push(button(opened.has(place) ? "Show more" : "Show all", show((opened.get(place) ?? 0) + PAGE)));
  if (opened.has(place)) buttons.push(button("Show fewer", show(0)));
  card.querySelector(".actions")?.remove();
  card.querySelector(".strips").replaceWith(strips, make("div", { className: "actions" }, ...buttons));
}

function cardOf(place) {
  if (place < 0) return byId(place === JUNK ? "junk" : "strays");
  if (!byId(`c${place}`)) {
    const parts = [make("h3"), make("p"), make("div", { className: "strips" })];
    byId("new-classes").prepend(make("article", { id: `c${place}`, className: "new" }, ...parts));
  }
  return byId(`c${place}`);
}

function drawSelection() {
  for (const element of document.querySelectorAll("figure[aria-checked=true]")) {
    element.ariaChecked = selected.has(+element.dataset.row);
  }
  const count = `${actions.length} correction${actions.length === 1 ? "" : "s"}`;
  const warning = isStored ? "" : ". This browser cannot keep them: save before you leave";
  byId("status").textContent = selected.size ? `${selected.size} selected` : count + warning;
  byId("confirm").disabled = byId("move").disabled = byId("mark").disabled = !selected.size;
  byId("undo").disabled = !actions.length;
  byId("command").hidden = !run.command || !actions.length;
}

function draw() {
  const focusedCard = document.activeElement.closest("article");
  const position = [...(focusedCard?.querySelectorAll("figure, .actions button") ?? [])].indexOf(document.activeElement);

  const places = [...document.querySelectorAll("article.new, article.known")].map((card) => +card.id.slice(1));
  const groups = new Map([OUTLIER, JUNK, ...places].map((place) => [place, []]));
  for (let row = 0; row < COUNT; row++) {
    if (!groups.has(state.place[row])) groups.set(state.place[row], []);
    if (frames[row]) groups.get(state.place[row]).push(row);
  }
  groups.forEach((rows, place) => drawCard(cardOf(place), place, rows));
  byId("suggested")?.querySelector(".strips").replaceChildren(strip("", run.labelNext, true));
  drawSelection();

  // The keyboard's place outlasts the drawing.
  if (focusedCard && !focusedCard.contains(document.activeElement)) {
    const stops = [...focusedCard.querySelectorAll("figure, .actions button")];
    const near = stops.slice(0, Math.max(position, 0) + 1).findLast((stop) => !stop.disabled);
    near?.focus({ preventScroll: true });
  }
}

// Pointer and keyboard

function ask(question, suggestion, then) {
  const dialog = byId("ask");
  const input = dialog.querySelector("input");
  dialog.querySelector("span").textContent = question;
  byId("names").replaceChildren(...state.names.filter(Boolean).map((name) => make("option", { value: name })));
  input.value = suggestion;
  dialog.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    dialog.close();
    if (event.submitter.value && input.value.trim()) then(input.value.trim());
  };
  dialog.showModal();
  input.select();
}

function enlarge(row) {
  const image = byId("large").querySelector("img");
  image.onerror = () => {
    image.onerror = null;
    image.src = run.previews[row] || thumbnails.get(row) || "";
  };
  image.src = fileAddress(row);
  byId("large").querySelector("p").textContent = pathOf(row);
  byId("large").showModal();
}

function toggle(element, asRange) {
  const card = [...element.closest("article").querySelectorAll("figure")];
  const ends = [card.indexOf(element), asRange && card.includes(lastClicked) ? card.indexOf(lastClicked) : card.indexOf(element)];
  const select = !selected.has(+element.dataset.row);
  for (const other of card.slice(Math.min(...ends), Math.max(...ends) + 1)) {
    select ? selected.add(+other.dataset.row) : selected.delete(+other.dataset.row);
    other.ariaChecked = select;
  }
  lastClicked = element;
  drawSelection();
}

function step(element, key) {
  const all = [...document.querySelectorAll("article:not([hidden]) figure")];
  const here = all.indexOf(element);
  if (key === "ArrowLeft" || key === "ArrowRight") return all[here + (key === "ArrowLeft" ? -1 : 1)];
  const others = key === "ArrowDown" ? all.slice(here + 1) : all.slice(0, here).reverse();
  const top = (other) => Math.round(other.getBoundingClientRect().top);
  return others.find((other) => top(other) !== top(element));
}

const onSelection = (kind, more) => () => selected.size && act({ kind, rows: [...selected], ...more });
const markJunk = onSelection("move", { name: run.junkLabel });
const move = () => selected.size && ask("Move to this class, or to a new one:", "", (name) => onSelection("move", { name })());
const clear = () => {
  selected.clear();
  drawSelection();
};

document.addEventListener("click", (event) => {
  const element = event.target.closest("figure[role]");
  if (!element) return;
  event.target.closest(".enlarge") ? enlarge(+element.dataset.row) : toggle(element, event.shiftKey);
});
document.addEventListener("dblclick", (event) => {
  const element = event.target.closest("figure[role]");
  if (element) enlarge(+element.dataset.row);
});
document.addEventListener("keydown", (event) => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const withModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (document.querySelector("dialog[open]") || (withModifier && key !== "z")) return;
  const element = event.target.closest("figure[role]");
  const keys = { c: onSelection("confirm"), m: move, j: markJunk, z: undo, s: save, Escape: clear };
  if (element) {
    keys[" "] = () => toggle(element, event.shiftKey);
    keys.Enter = () => enlarge(+element.dataset.row);
    if (key.startsWith("Arrow")) keys[key] = () => step(element, key)?.focus();
  }
  if (Object.hasOwn(keys, key)) {
    event.preventDefault();
    keys[key]();
  }
});

Object.entries({ confirm: onSelection("confirm"), move, mark: markJunk, undo, save }).forEach(([id, work]) => (byId(id).onclick = work));
byId("command").querySelector("code").textContent = run.command;
byId("bar").hidden = byId("help").hidden = false;
draw();
