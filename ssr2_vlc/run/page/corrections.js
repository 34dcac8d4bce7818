// What the person has said about a run's photos. The state is always the run's own, with the stored corrections played on it.
// A correction names its photos and its class by number, so it means the same whatever the run's guesses are called.
"use strict";

const run = JSON.parse(document.getElementById("run").textContent);
const COUNT = run.file.length;
const OUTLIER = -1;
const JUNK = -2;
const STORAGE = `gcd-correction-${run.id}-`;
const SAVED = `gcd-saved-${run.id}`;

const pathOf = (row) => run.folders[run.folder[row]] + run.file[row];
const clean = (name) => name.normalize("NFC").trim().replace(/\s+/g, " ");
const keyOf = (name) => clean(name).toUpperCase().toLowerCase(); // through upper case, so that ß is ss
const counted = (n, thing) => `${n.toLocaleString("en")} ${thing}${n === 1 ? "" : "s"}`;
const cameLabelled = new Set([...run.labelled, ...run.marked]);
const outliers = new Set(run.outliers);
const guessFor = (row) => (outliers.has(row) ? OUTLIER : run.cluster[row]);

// A burst is one photo: only the row that stands for it is ever moved.
const frames = new Int32Array(COUNT);
run.representative.forEach((row) => frames[row]++);

// The state

function initialState() {
  const state = {
    place: Int32Array.from(run.cluster, (_, row) => guessFor(row)), // a class's number, OUTLIER or JUNK
    labelled: new Uint8Array(COUNT),
    corrected: new Uint32Array(COUNT), // the order of its last correction on this page, or 0
    names: new Map(run.classes.map((card) => [card.id, card.name])),
    named: new Set(run.classes.filter((card) => !card.new).map((card) => card.id)), // by the person: the other names are guesses
    replaced: new Set(), // the classes that were renamed or merged away, and so are no longer what the run guessed
    merges: [],
  };
  run.marked.forEach((row) => (state.place[row] = JUNK));
  cameLabelled.forEach((row) => (state.labelled[run.representative[row]] = 1));
  return state;
}

// A photo whose label comes off is the run's guess again, if there still is one.
function withoutLabel(state, row) {
  return cameLabelled.has(row) || state.replaced.has(guessFor(row)) ? OUTLIER : guessFor(row);
}

function mergeAway(state, from, into, rows) {
  state.merges.push({ from, into, rows });
  state.replaced.add(from);
  state.names.delete(from);
  state.named.delete(from);
}

// The rows get the label `place`, which is then called `name`. With no place, their labels come off.
function apply(state, { rows, place, name, renamed, mergedFrom }, order) {
  for (const row of rows) {
    state.place[row] = place ?? withoutLabel(state, row);
    state.labelled[row] = place === null ? 0 : 1;
    state.corrected[row] = order;
  }
  if (name) {
    state.names.set(place, name);
    state.named.add(place);
  }
  if (renamed) state.replaced.add(place);
  if (mergedFrom !== undefined) mergeAway(state, mergedFrom, place, rows);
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
  return place === JUNK ? run.reserved.junk : state.names.get(place);
}

// The place of that name, or undefined. A class that has been emptied keeps its name.
function findClass(name) {
  if (keyOf(name) === run.reserved.junk) return JUNK;
  return [...state.names.keys()].find((place) => keyOf(nameOf(place)) === keyOf(name));
}

function afterMerges(place) {
  return state.merges.reduce((now, { from, into }) => (now === from ? into : now), place);
}

// The class that is written below an outlier, or undefined if that class has no photos.
function nearestClass(row) {
  const place = afterMerges(run.cluster[row]);
  return state.inUse.has(place) ? place : undefined;
}

// Storage. Each correction has an entry of its own, so two tabs never write over each other.

const unstored = new Map(); // the entries that the browser has refused to keep
let corrections = []; // in order, the undone ones too
let savedAs; // the name of the file that was saved last
let state;

function storedEntries() {
  try {
    return Object.entries(localStorage);
  } catch {
    return [];
  }
}

function refresh() {
  const entries = new Map([...storedEntries(), ...unstored]);
  savedAs = entries.get(SAVED);
  corrections = [...entries].filter(([key]) => key.startsWith(STORAGE)).map(([, text]) => JSON.parse(text));
  corrections.sort((a, b) => a.order - b.order || a.id - b.id);
  state = initialState();
  for (const correction of standing()) {
    for (const part of correction.parts ?? [correction]) apply(state, part, correction.order);
  }
  numberClashingGuesses(state);
  state.inUse = new Set(state.place.filter((_, row) => frames[row]));
}

function keep(key, text) {
  try {
    localStorage.setItem(key, text);
    unstored.delete(key);
  } catch {
    unstored.set(key, text);
  }
  refresh();
}

const store = (correction) => keep(STORAGE + correction.id, JSON.stringify(correction));
const standing = () => corrections.filter((correction) => !correction.undone);
const freshNumber = () => 2 ** 20 + Math.floor(Math.random() * 2 ** 30); // which no other tab will choose

// What was undone before the last correction cannot be redone.
const toRedo = () => corrections.find((correction) => correction.undone && correction.lastOrder === corrections.at(-1).order);

// `what` tells it in words.
function correct(what, correction) {
  store({ ...correction, what, id: freshNumber(), order: (corrections.at(-1)?.order ?? 0) + 1 });
}

// The corrections that a person can make. Each needs a fresh state, and may return a line for the person.

function undo() {
  const last = standing().at(-1);
  if (!last) return;
  store({ ...last, undone: true, lastOrder: corrections.at(-1).order });
  return `Undone: ${last.what}`;
}

function redo() {
  const next = toRedo();
  if (!next) return;
  store({ ...next, undone: false });
  return `Redone: ${next.what}`;
}

const inWords = (rows) => (rows.length === 1 ? run.file[rows[0]] : counted(rows.length, "photo"));

// To the class of that name, which is made if there is none. What is typed beats the spelling of a guess.
function moving(rows, typed) {
  const place = findClass(typed) ?? freshNumber();
  const needsName = place !== JUNK && !state.named.has(place);
  return { rows, place, name: needsName ? typed : undefined };
}

const moveTo = (rows, name) => correct(`move ${inWords(rows)} to ${name}`, moving(rows, name));
const markAsJunk = (rows) => correct(`mark ${inWords(rows)} as junk`, { rows, place: JUNK });
const unlabel = (rows) => correct(`unlabel ${inWords(rows)}`, { rows, place: null });

function mergeInto(place, name) {
  correct(`merge ${nameOf(place)} into ${name}`, { ...moving(members(place), name), mergedFrom: place });
}

// An emptied class of that name becomes part of this one.
function renameTo(place, name) {
  const owner = findClass(name);
  const renamed = owner !== place;
  correct(`rename ${nameOf(place)} to ${name}`, { rows: members(place), place, name, renamed, mergedFrom: renamed ? owner : undefined });
}

// Each photo is labelled as what it is shown as. An outlier is shown with its nearest class.
function confirmRows(rows) {
  const parts = new Map();
  for (const row of rows) {
    const place = state.place[row] === OUTLIER ? nearestClass(row) : state.place[row];
    if (place === undefined) continue;
    if (!parts.has(place)) parts.set(place, { rows: [], place, name: state.named.has(place) ? undefined : state.names.get(place) });
    parts.get(place).rows.push(row);
  }
  const confirmed = [...parts.values()].flatMap((part) => part.rows);
  if (confirmed.length) correct(`confirm ${inWords(confirmed)}`, { parts: [...parts.values()] });
  if (confirmed.length < rows.length) return "An outlier with no class below it needs Move";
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
  const card = run.classes.find((card) => !card.new && keyOf(card.name) === keyOf(label));
  return card ? nameOf(afterMerges(card.id)) : label;
}

// Pairs of path and label. Two reserved names are no labels: they say what the next run could not know of a photo that has none.
function labels() {
  const kept = run.kept.filter(([, , row]) => row === null || !state.corrected[run.representative[row]]);
  const pairs = kept.map(([path, label]) => [path, labelNow(label)]);
  const inConflict = new Set(kept.map(([, , row]) => row));
  const elsewhere = new Set(run.elsewhere);
  for (let row = 0; row < COUNT; row++) {
    const representative = run.representative[row];
    // A burst's other frames were never shown, so they get no class. The next run puts them with the one that was.
    // Junk is no class that they could follow it into, so they are marked too.
    const isSpokenOf = cameLabelled.has(row) || (state.corrected[representative] && (row === representative || state.place[representative] === JUNK));
    const hasLostItsGuess = state.place[row] === OUTLIER && !outliers.has(row) && !cameLabelled.has(row);
    if (isSpokenOf && state.labelled[representative]) {
      pairs.push([pathOf(row), nameOf(state.place[representative])]);
    } else if (hasLostItsGuess) {
      pairs.push([pathOf(row), run.reserved.outlier]);
    } else if (elsewhere.has(row) && !inConflict.has(row)) {
      pairs.push([pathOf(row), run.reserved.unlabelled]);
    }
  }
  return pairs;
}

function labelsFile() {
  const lines = labels().map(([path, label]) => `${cell(path)},${cell(label)}\r\n`);
  return new Blob(asBytes(`\ufeffpath,label\r\n${lines.join("")}`), { type: "text/csv" });
}

// Other corrections give another mark. So the browser never numbers the file, and a command never finds an outdated one.
function mark() {
  return standing().reduce((sum, correction) => sum + correction.id, parseInt(run.id.slice(0, 10), 16)).toString(36);
}

const labelsFileName = () => `labels-${mark()}.csv`;
const isUnsaved = () => standing().length > 0 && savedAs !== labelsFileName();

refresh();
