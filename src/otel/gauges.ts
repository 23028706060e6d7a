import { type Attributes, type BatchObservableResult, diag, type MeterProvider, metrics } from "@opentelemetry/api";
import type { Bus, GroupSummary, OutboxStats, Stats, StatsOptions } from "../index.ts";
import { singleFlight } from "../support/async.ts";
import { explain } from "../support/describe.ts";
import { anObject, checkOptions, checkValue, isRecord, rule } from "../support/options.ts";
import { endsWithin } from "../support/time.ts";
import { GROUP } from "./attributes.ts";
import { SCOPE } from "./instruments.ts";

export interface GaugeOptions {
  /** Default: the global one, which must have been set by now. */
  meterProvider?: MeterProvider;
}

/** Half of Prometheus's default timeout, since a scrape that fails loses the process's other metrics too. */
const READING_TIME = 5000;

type Gauges<Subject> = Record<string, [unit: string, description: string, (subject: Subject) => number | undefined]>;

function seconds(ms: number | undefined): number | undefined {
  return ms && ms / 1000;
}

const OF_GROUP: Gauges<GroupSummary> = {
  backlog: ["{message}", "Events that the group has not settled.", ({ backlog }) => backlog],
  "backlog.age": ["s", "How long the oldest of them has been due.", ({ age }) => seconds(age)],
  dead_letters: ["{message}", "Dead letters that wait for a replay or a drop.", ({ dead }) => dead],
  "parked.keys": ["{key}", "Keys that have stopped at a dead letter.", ({ parked }) => parked.keys],
  "parked.events": ["{message}", "Events behind those letters.", ({ parked }) => parked.events],
  "stuck.keys": [
    "{key}",
    "Keys that are retrying, wait for a version, or have a slow handler.",
    ({ reports }) => reports.reduce((sum, { stuckCount }) => sum + stuckCount, 0),
  ],
  "stuck.age": ["s", "How long the longest of them has been stuck.", ({ stuckAge }) => seconds(stuckAge)],
  instances: ["{instance}", "Live instances.", ({ instances }) => instances],
  "instances.idle": [
    "{instance}",
    "Those that have no partition.",
    ({ reports }) => reports.filter(({ idle }) => idle).length,
  ],
  "breakers.open": [
    "{instance}",
    "Instances in which a handler fails on every event.",
    ({ reports }) => reports.filter(({ breaker }) => breaker === "open").length,
  ],
};

const OF_OUTBOX: Gauges<OutboxStats> = {
  depth: ["{message}", "Committed events that are due and not yet with the broker.", ({ depth }) => depth],
  age: ["s", "How long the oldest of them has been due.", ({ age }) => seconds(age)],
  refused: ["{message}", "Committed events that the broker will not take.", ({ refused }) => refused],
};

function logFault(error: unknown): undefined {
  diag.warn(`lanebus could not read its gauges: ${explain(error)}`);
}

/** Gives undefined for a reading that fails or is late. A late one is not made again while it lasts. */
function readerOf(bus: Pick<Bus, "stats">, options: StatsOptions): () => Promise<Stats | undefined> {
  const read = singleFlight(() => bus.stats(options).catch(logFault));
  return async () => {
    const reading = read();
    return (await endsWithin(READING_TIME, reading)) ? reading : undefined;
  };
}

const aBus = rule("a bus", (value) => isRecord(value) && typeof value.stats === "function");

/**
 * Reports `bus.stats()` as gauges, read at each collection. They cover the whole namespace, so one process is enough.
 * Gives the function that ends it.
 */
export function observeStats(bus: Pick<Bus, "stats" | "describe">, options: GaugeOptions = {}): () => void {
  checkValue("The first argument of observeStats()", bus, aBus);
  checkOptions("observeStats()", options, { meterProvider: anObject });
  const meter = (options.meterProvider ?? metrics).getMeter(SCOPE);
  const create = <Subject>(prefix: string, gauges: Gauges<Subject>) =>
    Object.entries(gauges).map(([name, [unit, description, read]]) => ({
      gauge: meter.createObservableGauge(`lanebus.${prefix}.${name}`, { unit, description }),
      read,
    }));
  const [ofGroup, ofOutbox] = [create("group", OF_GROUP), create("outbox", OF_OUTBOX)];
  const up = meter.createObservableGauge("lanebus.stats.up", { description: "0 if the figures could not be read." });
  const inNamespace: Attributes = { "lanebus.namespace": bus.describe().namespace };
  const [readGroups, readOutbox] = [readerOf(bus, { outbox: false }), readerOf(bus, { groups: false })];
  const groupsSeen = new Set<string>();
  let hasOutbox = false;

  /** The SDK goes on exporting the last value of a series that is left out, so one that is not known is given as NaN. */
  const collect = async (result: BatchObservableResult): Promise<void> => {
    const observe = <Subject>(
      gauges: ReturnType<typeof create<Subject>>,
      subject?: Subject,
      more?: Attributes,
    ): void => {
      for (const { gauge, read } of gauges)
        result.observe(gauge, (subject && read(subject)) ?? Number.NaN, { ...inNamespace, ...more });
    };
    const [ofBroker, ofStore] = await Promise.all([readGroups(), readOutbox()]);
    const groups = new Map(ofBroker?.groups.map((group) => [group.name, group]));
    for (const name of groups.keys()) groupsSeen.add(name);
    hasOutbox ||= ofStore?.outbox !== undefined;
    result.observe(up, ofBroker && ofStore ? 1 : 0, inNamespace);
    for (const name of groupsSeen) observe(ofGroup, groups.get(name), { [GROUP]: name });
    if (hasOutbox) observe(ofOutbox, ofStore?.outbox);
  };

  const all = [up, ...[...ofGroup, ...ofOutbox].map(({ gauge }) => gauge)];
  meter.addBatchObservableCallback(collect, all);
  return () => meter.removeBatchObservableCallback(collect, all);
}
