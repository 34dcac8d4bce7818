// Drawing the state of corrections.js.
// All text goes in through textContent and attributes, so a name is never markup.

const PAGE = 200; // photos that a class shows at a time
const ARRIVALS = 24; // photos that it shows, until it is opened, of those that were moved into it

const byId = (id) => document.getElementById(id);
const hints = new Map(run.classes.map((card) => [card.id, card]));
const thumbnails = new Map([...document.querySelectorAll("figure[data-row]")].map((f) => [+f.dataset.row, f.firstChild.src]));
const selected = new Set();
const opened = new Map(); // how many of its photos a class shows, once it has been opened
const drawn = new WeakMap(); // what each card shows, so that only those that change are drawn again
let proposed = new Set(); // the photos that Split has selected, which their class shows first
let notice = ""; // what the last step had to say
let home = null; // the keyboard's last place among the classes: a card, what it had focused there, and that photo's index
let enlarged = null; // the rows that the enlarged view steps through, and its index among them

const visiblePhotos = () => [...document.querySelectorAll("article:not([hidden]) figure")];
const rowOf = (element) => +element.dataset.row;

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

function caption(row, withName) {
  const place = state.place[row];
  if (place === OUTLIER) return `${nameOf(nearestClass(row)) ?? ""}?`;
  const isQuestioned = place >= 0 && run.confidence[row] < 100 && !state.corrected[row];
  const tick = isQuestioned ? "✓?" : "✓";
  const sign = state.labelled[row] ? tick : `${run.confidence[row]}%`;
  return withName ? `${sign} ${nameOf(place)}` : sign;
}

function figure(row, withName) {
  const element = make("figure", { title: pathOf(row), tabIndex: -1, role: "checkbox", ariaChecked: selected.has(row) });
  element.dataset.row = row;
  const image = make("img", { loading: "lazy", decoding: "async", alt: run.file[row] });
  image.src = thumbnails.get(row) || run.previews[row] || fileAddress(row);
  element.append(image, make("button", { className: "enlarge", tabIndex: -1, ariaLabel: "Enlarge" }, "⤢"));
  if (frames[row] > 1) element.append(make("span", { className: "frames" }, `×${frames[row]}`));
  element.append(make("figcaption", {}, caption(row, withName)));
  return element;
}

function strip(title, rows, withName = false) {
  if (!rows.length) return "";
  const figures = rows.map((row) => figure(row, withName));
  return make("div", {}, title && make("h4", {}, title), make("div", { className: "strip" }, ...figures));
}

function button(label, onclick, disabled = false) {
  return make("button", { onclick, disabled, tabIndex: -1 }, label);
}

function photoStrips(place, rows) {
  const leaving = rows.filter((row) => proposed.has(row));
  const others = rows.filter((row) => !proposed.has(row));
  const first = strip("These would leave: check them, and press Split again", leaving);
  if (opened.has(place)) {
    others.sort((a, b) => state.labelled[a] - state.labelled[b] || run.confidence[a] - run.confidence[b]);
    return [first, strip("Most doubtful first", others.slice(0, opened.get(place)))];
  }

  const isHere = (row) => state.place[row] === place && !proposed.has(row);
  const typical = (hints.get(place)?.typical ?? []).filter(isHere);
  const doubtful = (hints.get(place)?.doubtful ?? []).filter(isHere);
  const rest = others.filter((row) => !typical.includes(row) && !doubtful.includes(row));
  const arrived = rest.filter((row) => state.corrected[row] && guessFor(row) !== place);
  arrived.sort((a, b) => state.corrected[b] - state.corrected[a]).splice(ARRIVALS);
  const filling = typical.length ? [] : rest.filter((row) => !arrived.includes(row)).slice(0, place < 0 ? ARRIVALS : 6);
  return [first, strip("Most typical", typical), strip("Most doubtful", doubtful), strip("Moved here", arrived), strip("", filling)];
}

function drawSummary(card, place, rows) {
  const summary = card.querySelector("p");
  summary.dataset.words ??= summary.textContent.split(" · ").slice(1).join(" · ");
  const labelled = rows.filter((row) => state.labelled[row]).length;
  let text = counted(rows.length, "photo");
  if (place === OUTLIER) text += " that seem to belong to no class";
  if (place >= 0 && labelled) text += `, ${labelled.toLocaleString("en")} labelled`;
  summary.textContent = [text, summary.dataset.words].filter(Boolean).join(" · ");
  if (place >= 0) card.querySelector("h3").textContent = nameOf(place) ?? "";
}

function drawHint(card, place, groups) {
  const hint = card.querySelector(".hint");
  if (!hint) return;
  const { close, mixed } = hints.get(place);
  const sentences = [];
  if (groups.get(close)?.length && close >= 0) sentences.push(`Close to ${nameOf(close)}.`);
  if (mixed) sentences.push("Looks mixed.");
  hint.textContent = sentences.join(" ");
}

function drawCard(card, place, rows) {
  const shown = rows.map((row) => [row, caption(row), proposed.has(row)]);
  const content = JSON.stringify([nameOf(place), opened.get(place), shown]);
  if (drawn.get(card) === content) return;
  drawn.set(card, content);
  card.hidden = place !== OUTLIER && !rows.length;
  drawSummary(card, place, rows);

  const strips = make("div", { className: "strips" }, ...photoStrips(place, rows));
  const show = (count) => () => {
    count ? opened.set(place, count) : opened.delete(place);
    draw();
  };
  const buttons = place >= 0 ? classButtons(place, rows) : [];
  if (strips.querySelectorAll("figure").length < rows.length) {
    buttons.push(button(opened.has(place) ? "Show more" : "Show all", show((opened.get(place) ?? 0) + PAGE)));
  }
  if (opened.has(place)) buttons.push(button("Show fewer", show(0)));
  card.querySelector(".actions")?.remove();
  card.querySelector(".strips").replaceWith(strips, make("div", { className: "actions" }, ...buttons));
}

function cardOf(place) {
  if (place < 0) return byId(place === JUNK ? "junk" : "outlier-card");
  if (!byId(`c${place}`)) {
    const parts = [make("h3"), make("p"), make("div", { className: "strips" })];
    byId("new-classes").prepend(make("article", { id: `c${place}`, className: "new" }, ...parts));
  }
  return byId(`c${place}`);
}

function drawHeadings(groups) {
  const count = (kind) => document.querySelectorAll(`article.${kind}:not([hidden])`).length;
  document.title = byId("title").textContent = `${count("new")} new and ${count("known")} known classes`;
  byId("none-new").hidden = count("new") > 0;
  const rows = [...groups.values()].flat();
  const labelled = rows.filter((row) => state.labelled[row]).length;
  byId("counts").textContent = `${counted(rows.length, "photo")}, ${labelled.toLocaleString("en")} labelled.`;
}

function drawMap() {
  for (const point of document.querySelectorAll(".map a")) {
    const place = state.place[run.representative[rowOf(point)]];
    const card = cardOf(place);
    const colour = place < 0 ? "#888" : card.style.borderLeftColor || "currentColor";
    point.setAttribute("href", `#${card.id}`);
    point.querySelector("title").textContent = nameOf(place) ?? "outlier";
    point.firstChild.setAttribute("stroke", colour);
    point.firstChild.setAttribute("fill", card.className === "known" ? "transparent" : colour);
  }
}

function drawBar() {
  for (const element of document.querySelectorAll("figure[role]")) element.ariaChecked = selected.has(rowOf(element));
  let status = counted(standing().length, "correction");
  if (isUnsaved()) status += unstored.size ? ", not saved, and this browser cannot keep them" : ", not saved";
  byId("status").textContent = selected.size ? `${selected.size} selected` : status;
  byId("status").classList.toggle("hint", isUnsaved() && !selected.size);
  byId("notice").textContent = notice;
  for (const id of ["confirm", "move", "mark", "unlabel"]) byId(id).disabled = !selected.size;
  for (const [id, step] of [["undo", standing().at(-1)], ["redo", toRedo()]]) {
    byId(id).disabled = !step;
    byId(id).title = step?.what ?? "";
  }
  byId("command").hidden = !run.command;
  byId("command").querySelector("code").textContent = `${run.command} --labelled ${labelsFileName()}`;
  if (run.command) byId("export").textContent = `--export classes-${mark()}`;
}

function drawEnlarged() {
  const row = enlarged.rows[enlarged.index];
  const image = byId("large").querySelector("img");
  image.onerror = () => {
    image.onerror = null;
    image.src = run.previews[row] || thumbnails.get(row) || "";
  };
  image.src = fileAddress(row);
  byId("large-class").textContent = `${caption(row, true)} (${enlarged.index + 1} of ${enlarged.rows.length})`;
  byId("large-path").textContent = pathOf(row);
}

// Tab reaches one photo of the page, and then the buttons of its class. The arrows reach the others.
function makeTabStop(element) {
  for (const stop of document.querySelectorAll("article [tabindex='0']")) stop.tabIndex = -1;
  const card = element.closest("article");
  const photo = element.matches("figure") ? element : card.querySelector("figure");
  for (const stop of [photo, ...card.querySelectorAll(".actions button")]) {
    if (stop) stop.tabIndex = 0;
  }
}

const identityOf = (element) => element.dataset.row ?? element.textContent;

function remember(focused) {
  const element = focused.closest("figure") ?? focused;
  const card = element.closest("article");
  home = { card, identity: identityOf(element), index: [...card.querySelectorAll("figure")].indexOf(element) };
}

// The first photo that is shown in this element or after it, or else the last one of all.
function photoFrom(element) {
  const photos = visiblePhotos();
  return photos.find((photo) => element.compareDocumentPosition(photo) & Node.DOCUMENT_POSITION_FOLLOWING) ?? photos.at(-1);
}

// To the same photo or button. If that has gone, then to a photo near its place, since another button would do something else.
function focusHome() {
  const { card, identity, index } = home ?? { card: document.body, index: 0 };
  const shown = (selector) => (card.hidden ? [] : [...card.querySelectorAll(selector)]);
  const same = shown("figure[role], .actions button:enabled").find((element) => identityOf(element) === identity);
  const near = shown("figure[role]").slice(0, Math.max(index, 0) + 1).at(-1);
  (same ?? near ?? photoFrom(card))?.focus({ preventScroll: true });
}

function draw() {
  const focused = document.activeElement;
  if (focused.closest("article")) remember(focused);
  const places = [...document.querySelectorAll("article.new, article.known")].map((card) => +card.id.slice(1));
  const groups = new Map([OUTLIER, JUNK, ...places].map((place) => [place, []]));
  for (let row = 0; row < COUNT; row++) {
    if (!groups.has(state.place[row])) groups.set(state.place[row], []);
    if (frames[row]) groups.get(state.place[row]).push(row);
  }
  for (const [place, rows] of groups) {
    drawCard(cardOf(place), place, rows);
    drawHint(cardOf(place), place, groups);
  }
  byId("suggested")?.querySelector(".strips").replaceChildren(strip("", run.labelNext, true));
  drawHeadings(groups);
  drawMap();
  drawBar();
  if (enlarged) drawEnlarged();

  if (!focused.isConnected || focused.disabled || focused.closest("[hidden]")) focusHome();
  const first = document.querySelector("article:not([hidden]) figure");
  if (first && !document.querySelector("article:not([hidden]) figure[tabindex='0']")) makeTabStop(first);
}
