import { BROKER_NAMES, type BrokerBench, type Target, type WorkloadName } from "./contender.ts";
import { format, markdownTable, median } from "./figures.ts";
import type { Figure } from "./workload.ts";
import { workloads } from "./workloads.ts";

/** One contender, with a figure from each round. */
export interface Row {
  readonly broker: string;
  readonly name: string;
  readonly label: string;
  readonly figures: Partial<Record<WorkloadName, Figure[]>>;
}

/** What `--json` writes. */
export interface Results {
  readonly machine: string;
  readonly rounds: number;
  readonly rows: readonly Row[];
}

const TABLES: WorkloadName[][] = [
  ["ordered", "faulty", "flood", "latency", "keyed-latency"],
  ["tickets", "footprint", "footprint-x10", "idle"],
  ["hears-all", "choosy", "choosy-apart", "unshared-apart"],
  ["hears-all-unkeyed", "choosy-unkeyed"],
  ["latency-apart"],
  ["hot-key"],
  ["inbox"],
];

/** The figure of the median round. */
export function medianOf(row: Row | undefined, workload: WorkloadName) {
  const figures = row?.figures[workload] ?? [];
  const middle = median(figures.map(({ value }) => value));
  return figures.find(({ value }) => value === middle);
}

function cellOf(figure: Figure | undefined) {
  const parts = figure?.parts ? ` (${figure.parts.map(format).join(" / ")})` : "";
  return figure ? format(figure.value) + parts : "";
}

function tableOf(allRows: readonly Row[], allColumns: readonly WorkloadName[]) {
  const columns = allColumns.filter((workload) => allRows.some(({ figures }) => figures[workload]));
  const rows = allRows.filter(({ figures }) => columns.some((workload) => figures[workload]));
  const titleOf = (name: WorkloadName) =>
    `${name}, ${workloads[name].unit}${workloads[name].parts ? ` (${workloads[name].parts})` : ""}`;
  const cellsOf = (row: Row) => [
    BROKER_NAMES[row.broker],
    row.name === "lanebus" ? `**${row.label}**` : row.label,
    ...columns.map((workload) => cellOf(medianOf(row, workload))),
  ];
  return rows.length === 0 ? [] : markdownTable(["Broker", "Contender", ...columns.map(titleOf)], rows.map(cellsOf));
}

const verdictOf = (met: boolean) => (met ? "met" : "**missed**");

/** Rates are compared as rates, and times as times, unless lanebus must be several times faster. */
function againstPeer(ours: Row, rows: readonly Row[], { workload, peer, peerWorkload = workload, times }: Target) {
  const theirs = rows.find(({ broker, name }) => `${broker}/${name}` === peer);
  const [our, their] = [medianOf(ours, workload)?.value, medianOf(theirs, peerWorkload)?.value];
  if (our === undefined || their === undefined) return [];
  const isTime = workloads[workload].better === "lower";
  const speedOf = (a: number, b: number) => (isTime ? b / a : a / b);
  const asTime = isTime && times <= 1;
  const shown = (speed: number) => format(asTime ? 1 / speed : speed);
  const byRound = (ours.figures[workload] ?? []).map(({ value }, round) =>
    speedOf(value, theirs?.figures[peerWorkload]?.[round]?.value ?? their),
  );
  const goal = asTime ? `at most ${shown(times)} × the time of` : `${shown(times)} × the speed of`;
  const [speed, range] = [speedOf(our, their), `${shown(Math.min(...byRound))} to ${shown(Math.max(...byRound))}`];
  return [
    [
      workload,
      `${goal} ${theirs === ours ? peerWorkload : theirs?.label}`,
      `${shown(speed)} ×`,
      range,
      verdictOf(speed >= times),
    ],
  ];
}

function againstLimit(ours: Row, workload: WorkloadName) {
  const [{ limit, unit }, our] = [workloads[workload], medianOf(ours, workload)?.value];
  if (limit === undefined || our === undefined) return [];
  return [[workload, `under ${limit} ${unit}`, format(our), "", verdictOf(our < limit)]];
}

export function markdownOf({ machine, rounds, rows }: Results, benches: ReadonlyMap<string, BrokerBench>) {
  const targets = rows
    .filter(({ name }) => name === "lanebus")
    .flatMap((ours) =>
      [
        ...(benches.get(ours.broker)?.targets ?? []).flatMap((target) => againstPeer(ours, rows, target)),
        ...TABLES.flat().flatMap((workload) => againstLimit(ours, workload)),
      ].map((cells) => [BROKER_NAMES[ours.broker], ...cells]),
    );
  const head = ["Broker", "Workload", "Target", "lanebus", "Worst to best round", "Result"];
  return [
    `${rounds === 1 ? "One round" : `Medians of ${rounds} rounds`}, on ${machine}.`,
    ...TABLES.flatMap((columns) => tableOf(rows, columns)),
    ...(targets.length > 0 ? [markdownTable(head, targets)] : []),
  ].join("\n\n");
}
