/** Draws the rates in a run's `--json` file: npx tsx bench/chart.ts results.json chart.svg */
import { readFileSync, writeFileSync } from "node:fs";
import { BROKER_NAMES, type WorkloadName } from "./contender.ts";
import { format } from "./figures.ts";
import { medianOf, type Results, type Row } from "./report.ts";

const PANELS: [WorkloadName, string][] = [
  ["ordered", "ordered: 5 ms each"],
  ["faulty", "faulty: 1 % fail once"],
  ["flood", "flood: no keys, no wait"],
];
const [MARGIN, LABELS, PANEL, LONGEST_BAR, TOP, LINE, BAR, GAP] = [16, 310, 190, 120, 84, 20, 13, 12];
const WIDTH = LABELS + PANELS.length * PANEL;

/** The background is painted too, since a page's theme need not be the one that an image is told of. */
const STYLE = `
svg { font: 12px system-ui, sans-serif; fill: #1f2328 }
.page { fill: #ffffff } .ours { fill: #0969da } .peer { fill: #8c959f } .quiet { fill: #59636e } .rule { fill: #d1d9e0 }
.strong { font-weight: 600 } .title { font-size: 15px }
@media (prefers-color-scheme: dark) {
  svg { fill: #f0f6fc }
  .page { fill: #0d1117 } .ours { fill: #4493f8 } .peer { fill: #6e7681 } .quiet { fill: #9198a1 } .rule { fill: #3d444d }
}`;

const [input, output] = process.argv.slice(2);
if (!output) throw new Error("Give a file that `npm run bench -- --json` wrote, and the SVG file to write");
const { machine, rounds, rows: allRows }: Results = JSON.parse(readFileSync(input, "utf8"));
const rateOf = (row: Row, workload: WorkloadName) => medianOf(row, workload)?.value ?? 0;
// With no broker, memory's figures would only squeeze the others.
const rows = allRows.filter((row) => row.broker !== "memory" && PANELS.some(([workload]) => rateOf(row, workload) > 0));
const highest = Math.max(...rows.flatMap((row) => PANELS.map(([workload]) => rateOf(row, workload))));

const escaped = (words: string) => words.replace(/[&<]/g, (character) => `&#${character.charCodeAt(0)};`);
const text = (x: number, y: number, kind: string, words: string) =>
  `<text x="${x}" y="${y}" class="${kind}">${escaped(words)}</text>`;
const box = (x: number, y: number, width: number, height: number, kind: string) =>
  `<rect x="${x}" y="${y}" width="${width}" height="${height}" class="${kind}"/>`;

function drawRow(row: Row, y: number) {
  const [ours, baseline] = [row.name === "lanebus", y + BAR - 2];
  const bars = PANELS.flatMap(([workload], panel) => {
    const [rate, x] = [rateOf(row, workload), LABELS + panel * PANEL];
    const length = Math.max(1, Math.round((LONGEST_BAR * rate) / highest));
    if (rate === 0) return [];
    return [
      box(x, y, length, BAR, ours ? "ours" : "peer"),
      text(x + length + 5, baseline, ours ? "strong" : "quiet", format(rate)),
    ];
  });
  return [text(MARGIN + 86, baseline, ours ? "strong" : "", row.label), ...bars];
}

const title = "Events a second, by workload";
const shapes = [
  text(MARGIN, 26, "strong title", title),
  text(
    MARGIN,
    44,
    "quiet",
    `${rounds === 1 ? "One round" : `Medians of ${rounds} rounds`}, on ${machine}. Longer is better.`,
  ),
  ...PANELS.map(([, heading], panel) => text(LABELS + panel * PANEL, TOP - 14, "strong", heading)),
];
let y = TOP;
for (const broker of new Set(rows.map((row) => row.broker))) {
  shapes.push(
    box(MARGIN, y - 7, WIDTH - 2 * MARGIN, 1, "rule"),
    text(MARGIN, y + BAR - 2, "quiet", BROKER_NAMES[broker]),
  );
  const fastestFirst = rows
    .filter((row) => row.broker === broker)
    .sort((a, b) => rateOf(b, "ordered") - rateOf(a, "ordered"));
  for (const row of fastestFirst) {
    shapes.push(...drawRow(row, y));
    y += LINE;
  }
  y += GAP;
}

const svg = [
  `<svg xmlns="http://www.w3.org/2000/svg" width="${WIDTH}" height="${y}" viewBox="0 0 ${WIDTH} ${y}" role="img">`,
  `<title>${title}</title>`,
  `<style>${STYLE}\n</style>`,
  box(0, 0, WIDTH, y, "page"),
  ...shapes,
  "</svg>\n",
];
writeFileSync(output, svg.join("\n"));
