// Filters the report's wrong answers and renders confusion matrices. User text is inserted only as text nodes.
const getElement = (id) => document.getElementById(id);
const { tasks, models } = JSON.parse(getElement("answers").textContent);
const PAGE_SIZE = 50;
let visibleRowCount = PAGE_SIZE;

function createElement(tag, content, properties = {}) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...[content].flat());
  return element;
}
const createRow = (cellTag, cells) => createElement("tr", cells.map((cell) => (cell instanceof Node ? cell : createElement(cellTag, String(cell)))));
const createTable = (headers, rows, className) => createElement("table", [createElement("thead", createRow("th", headers)), createElement("tbody", rows)], { className });
// The text is wrapped in a div because max-height has no effect on a table cell.
const createTextCell = (text) => createElement("td", createElement("div", String(text), { className: "text" }));
const formatPercent = (count, total) => (total ? ((100 * count) / total).toFixed(1) : "–");
const getWrongAnswers = (task, model) => (Object.hasOwn(task.wrong, model) ? task.wrong[model] : null);
const sumValues = (values) => values.reduce((total, value) => total + value, 0);

// Return the cell values of the rows that match the selected task, model, kind and search text.
function findMatchingRows() {
  const [selectedTask, model, kind] = ["task", "model", "kind"].map((id) => getElement(id).value);
  const query = getElement("search").value.toLowerCase();
  return tasks.flatMap(([name, task]) => {
    if (selectedTask && name !== selectedTask) return [];
    const answers = kind === "wrong" ? (getWrongAnswers(task, model) ?? []) : task.changed.filter(([, score]) => score >= 1 === (kind === "fixed"));
    const rows = answers.map(([exampleIndex, score, ...texts]) => [name, ...task.examples[exampleIndex], ...texts, score]);
    return query ? rows.filter((cells) => cells.some((cell) => String(cell).toLowerCase().includes(query))) : rows;
  });
}

function renderAnswers() {
  const rows = findMatchingRows();
  const isRunDiff = getElement("kind").value !== "wrong";
  const headers = ["task", "source", "prompt", "reference", "prediction", ...(isRunDiff ? ["previous prediction"] : []), "score"];
  const visibleRows = rows.slice(0, visibleRowCount).map((cells) => createRow("td", cells.map(createTextCell)));
  getElement("model").disabled = isRunDiff;
  getElement("count").textContent = `${rows.length.toLocaleString("en")} matching`;
  getElement("wrong-answers").replaceChildren(createTable(headers, visibleRows, "samples"));
  getElement("more").hidden = rows.length <= visibleRowCount;
}

// Return the sorted labels and counts[reference][prediction]. The last column counts predictions that are not a label.
function computeConfusionMatrix(task, wrongAnswers) {
  const labels = [...new Set(task.examples.map(([, , reference]) => reference))].sort();
  const labelIndices = new Map(labels.map((label, index) => [label, index]));
  const predictions = new Map(wrongAnswers.map(([exampleIndex, , prediction]) => [exampleIndex, prediction]));
  const counts = labels.map(() => Array(labels.length + 1).fill(0));
  task.examples.forEach(([, , reference], exampleIndex) => {
    counts[labelIndices.get(reference)][labelIndices.get(predictions.get(exampleIndex) ?? reference) ?? labels.length] += 1;
  });
  return { labels, counts };
}

function createLabelScoreTable({ labels, counts }) {
  const scores = labels.map((label, index) => {
    const truePositives = counts[index][index];
    const support = sumValues(counts[index]);
    const predictedCount = sumValues(counts.map((row) => row[index]));
    const f1 = formatPercent(2 * truePositives, support + predictedCount);
    return [label, support, formatPercent(truePositives, predictedCount), formatPercent(truePositives, support), f1];
  });
  scores.sort((first, second) => first.at(-1) - second.at(-1));
  const rows = scores.map(([label, ...values]) => createRow("td", [createElement("th", label), ...values]));
  return createTable(["label", "n", "precision", "recall", "F1"], rows, "");
}

function createConfusionTable({ labels, counts }) {
  const createCountCell = (count, isDiagonal) => (count ? createElement("td", String(count), { className: isDiagonal ? "correct" : "incorrect" }) : createElement("td", ""));
  const rows = counts.map((row, rowIndex) => createRow("th", [labels[rowIndex], ...row.map((count, columnIndex) => createCountCell(count, rowIndex === columnIndex))]));
  const headers = ["", ...labels, "no label"].map((label) => createElement("th", createElement("span", label)));
  return createTable(headers, rows, "matrix");
}

function renderLabelTables() {
  const task = new Map(tasks).get(getElement("task").value);
  const wrongAnswers = task?.hasLabels && getWrongAnswers(task, getElement("model").value);
  getElement("labels").hidden = !wrongAnswers;
  if (!wrongAnswers) return;
  const matrix = computeConfusionMatrix(task, wrongAnswers);
  getElement("per-label").replaceChildren(createLabelScoreTable(matrix));
  getElement("matrix").replaceChildren(createConfusionTable(matrix));
}

function applyFilters() {
  visibleRowCount = PAGE_SIZE;
  renderAnswers();
  renderLabelTables();
}

getElement("task").append(...tasks.map(([name, task]) => new Option(task.hasLabels ? `${name} (labels)` : name, name)));
getElement("model").append(...models.map((name) => new Option(name, name, false, name === "final")));
for (const id of ["task", "model", "kind"]) getElement(id).addEventListener("change", applyFilters);
getElement("search").addEventListener("input", () => { visibleRowCount = PAGE_SIZE; renderAnswers(); });
getElement("more").addEventListener("click", () => { visibleRowCount += 4 * PAGE_SIZE; renderAnswers(); });
for (const link of document.querySelectorAll("a[data-kind]")) {
  link.addEventListener("click", () => {
    getElement("task").value = link.dataset.task;
    getElement("kind").value = link.dataset.kind;
    getElement("search").value = "";
    applyFilters();
  });
}
applyFilters();
