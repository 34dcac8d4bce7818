// What the person has said about a run's photos. The state is always the run's own, with the stored corrections played on it.
// A correction names its photos and its class by number, so it means the same whatever the run's guesses are called.
"use strict";

const run = JSON.parse(document.getElementById("run").textContent);
const COUNT = run.file.length;
const OUTLIER = -1;
const JUNK = -2;
const STORAGE = `gcd-correction-${run.id}-`;

const pathOf = (row) => run.folders[run.folder[row]] + run.file[row];
const clean = (name) => name.normalize("NFC").trim().replace(/\s+/g, " ");
const keyOf = (name) => clean(name).toUpperCase().toLowerCase(); // through upper case, so that ß is ss
const outliers = new Set(run.outliers);
const guessFor = (row) => (outliers.has(row) ? OUTLIER : run.cluster[row]);

// A burst is one photo: only the row that stands for it is ever moved.
const frames = new Int32Array(COUNT);
run.standIn.forEach((row) => frames[row]++);

// The state

function initialState() {
  const state = {
    place: Int32Array.from(run.cluster, (_, row) => guessFor(row)), // a class's number, OUTLIER or JUNK
    labelled: new Uint8Array(COUNT),
    corrected: new Uint32Array(COUNT), // the order of its last correction on this page, or 0
    names: new Map(run.classes.map((card) => [card.id, card.name])),
    named: new Set(run.classes.filter((card) => !card.new).map((card) => card.id)), // by the person: the other names are guesses
    merges: [],
  };
  run.labelled.forEach((row) => (state.labelled[run.standIn[row]] = 1));
  for (const row of run.marked) {
    state.place[run.standIn[row]] = JUNK;
    state.labelled[run.standIn[row]] = 1;
  }
  return state;
}

// The rows get the label `place`, which is then called `name`. With no place, their labels come off.
function apply(state, { rows, place, name, mergedFrom }, order) {
  for (const row of rows) {
    state.place[row] = place ?? guessFor(row);
    state.labelled[row] = place === null ? 0 : 1;
    state.corrected[row] = order;
  }
  if (name) {
    state.names.set(place, name);
    state.named.add(place);
  }
  if (mergedFrom !== undefined) state.merges.push({ from: mergedFrom, into: place, rows });
}

// A guess gives way to a name that the person has chosen.
function numberClashingGuesses(state) {
  const taken = new Set([...state.named].map((place) => keyOf(state.names.get(place))));
  for (const [place, guess] of state.names) {
    if (state.named.has(place)) continue;
    let name = guess;
    for (let number = 2; taken.has(keyOf(name)); number++) name = `${guess} ${number}`;
    state.names.set(place, name);
    taken.add(keyOf(name));
  }
}

function members(place) {
  const rows = [];
  for (let row = 0; row < COUNT; row++) {
    if (state.place[row] === place && frames[row]) rows.push(row);
  }
  return rows;
}

function nameOf(place) {
  return place === JUNK ? run.junkLabel : state.names.get(place);
}

// The place of that name, or undefined. A class that has been emptied is gone.
function findClass(name) {
  if (keyOf(name) === run.junkLabel) return JUNK;
  return [...state.names.keys()].find((place) => keyOf(nameOf(place)) === keyOf(name) && state.place.includes(place));
}

// Storage. Each correction has an entry of its own, so two tabs never write over each other.

const unstored = new Map(); // the entries that the browser has refused to keep
let corrections = []; // in order, the undone ones too
let state;

function storedEntries() {
  try {
    return Object.entries(localStorage).filter(([key]) => key.startsWith(STORAGE));
  } catch {
    return [];
  }
}

function refresh() {
  const entries = new Map([...storedEntries(), ...unstored]);
  corrections = [...entries.values()].map((text) => JSON.parse(text));
  corrections.sort((a, b) => a.order - b.order || a.id - b.id);
  state = initialState();
  for (const correction of standing()) {
    for (const part of correction.parts ?? [correction]) apply(state, part, correction.order);
  }
  numberClashingGuesses(state);
}

function store(correction) {
  const [key, text] = [STORAGE + correction.id, JSON.stringify(correction)];
  try {
    localStorage.setItem(key, text);
    unstored.delete(key);
  } catch {
    unstored.set(key, text);
  }
  refresh();
}

const standing = () => corrections.filter((correction) => !correction.undone);
const freshNumber = () => 2 ** 20 + Math.floor(Math.random() * 2 ** 30); // which no other tab will choose

// What was undone before the last correction cannot be redone.
const toRedo = () => corrections.find((correction) => correction.undone && correction.lastOrder === corrections.at(-1).order);

function correct(correction) {
  refresh();
  store({ ...correction, id: freshNumber(), order: (corrections.at(-1)?.order ?? 0) + 1 });
}

function undo() {
  refresh();
  const last = standing().at(-1);
  if (last) store({ ...last, undone: true, lastOrder: corrections.at(-1).order });
}

function redo() {
  refresh();
  if (toRedo()) store({ ...toRedo(), undone: false });
}

// The corrections that a person can make

// To the class of that name, which is made if there is none. What is typed beats the spelling of a guess.
function moveTo(rows, typed, more = {}) {
  refresh();
  const place = findClass(typed) ?? freshNumber();
  const needsName = place !== JUNK && !state.named.has(place);
  correct({ rows, place, name: needsName ? clean(typed) : undefined, ...more });
}

// Each photo is labelled as what it is shown as. An outlier is shown with its nearest class.
function confirmRows(rows) {
  const shownAs = (row) => (state.place[row] === OUTLIER ? run.cluster[row] : state.place[row]);
  const byPlace = Map.groupBy(rows, shownAs);
  byPlace.delete(OUTLIER);
  const parts = [...byPlace].map(([place, rows]) => ({ rows, place, name: state.named.has(place) ? undefined : state.names.get(place) }));
  if (parts.length) correct({ parts });
}

// Saving

function cell(text) {
  const isFormula = /^'*[=+\-@\t\r]/.test(text); // a spreadsheet would run it
  const safe = isFormula || run.noLabel.includes(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

// A byte of a file's name that is not UTF-8 arrives as a lone surrogate, and has to leave as that byte.
function asBytes(text) {
  return text.split(/([\udc80-\udcff])/u).map((part, i) => (i % 2 ? Uint8Array.of(part.charCodeAt(0) - 0xdc00) : part));
}

// A label whose photo is not on the page follows its class through renaming and merging.
function labelNow(label) {
  let place = run.classes.find((card) => !card.new && keyOf(card.name) === keyOf(label))?.id;
  if (place === undefined) return label;
  for (const merge of state.merges) {
    if (merge.from === place) place = merge.into;
  }
  return nameOf(place);
}

// Pairs of path and label.
function labels() {
  const byPath = new Map();
  const earlier = new Set([...run.labelled, ...run.marked]);
  for (let row = 0; row < COUNT; row++) {
    const standIn = run.standIn[row];
    // A burst's other frames were never shown, so they get no new label. The next run puts them with the one that was.
    const isSpokenOf = earlier.has(row) || (row === standIn && state.corrected[row]);
    if (isSpokenOf && state.labelled[standIn]) byPath.set(pathOf(row), nameOf(state.place[standIn]));
  }
  const kept = run.kept.filter(([, , row]) => row === null || !state.corrected[run.standIn[row]]);
  return [...byPath, ...kept.map(([path, label]) => [path, labelNow(label)])];
}

function labelsFile() {
  const lines = labels().map(([path, label]) => `${cell(path)},${cell(label)}\r\n`);
  return new Blob(asBytes(`\ufeffpath,label\r\n${lines.join("")}`), { type: "text/csv" });
}

// Other corrections give another name. So the browser never numbers the file, and a command never finds an outdated one.
function labelsFileName() {
  const number = standing().reduce((sum, correction) => sum + correction.id, parseInt(run.id.slice(0, 10), 16));
  return `labels-${number.toString(36)}.csv`;
}

refresh();
