import { BROKER_NAMES, IDLE_LIMIT, MEMORY_LIMIT } from "../contender.ts";
import { format, markdownTable, median } from "../figures.ts";
import { machine } from "../harness.ts";
import { cases } from "./cases.ts";
import type { Published } from "./publisher.ts";

export interface Result {
  readonly published: Published;
  /** Events a second, counted in each group. */
  readonly rate: number;
  /** Of the largest instance. */
  readonly memory: number;
  /** The consumers' processor time for each event, in microseconds. A busy machine changes it less than the rate. */
  readonly cpu: number;
  readonly repeats: number;
  readonly idle: number | undefined;
}

/** Each figure's median, or undefined if there is none. */
const medianOf = (results: readonly Result[]) => (pick: (result: Result) => number | undefined) =>
  median(results.flatMap((result) => pick(result) ?? []));

function cellOf(results: readonly Result[]) {
  const of = medianOf(results);
  const memory = of(({ memory }) => memory);
  const shown = memory < MEMORY_LIMIT ? format(memory) : `**${format(memory)}**`;
  return [format(of(({ published }) => published.rate)), format(of(({ rate }) => rate)), shown].join(" / ");
}

function remarksOn(broker: string, name: string, results: readonly Result[]) {
  const of = medianOf(results);
  const [writeRate, idle] = [of(({ published }) => published.writeRate), of(({ idle }) => idle)];
  const remarks: string[] = [];
  const partitions = broker === "rabbitmq" && cases[name].rabbitPartitions;
  if (partitions) remarks.push(`with ${partitions} partitions`);
  if (writeRate) remarks.push(`one transaction wrote ${format(writeRate)} rows a second`);
  const lastWait = of(({ published }) => published.lastWait);
  if (lastWait) remarks.push(`another key's row behind them waited ${format(lastWait)} ms`);
  if (idle !== undefined) {
    const each = idle / cases[name].groups;
    remarks.push(`creating them took ${format(of(({ published }) => published.setupTime) / 1000)} s`);
    remarks.push(`idle, each used ${format(each)} % of a core${each < IDLE_LIMIT ? "" : " (**missed**)"}`);
  }
  const repeats = Math.max(...results.map(({ repeats }) => repeats));
  if (repeats > 0) remarks.push(`up to ${repeats} events were repeated`);
  return remarks.join("; ");
}

export class WideReport {
  readonly #results = new Map<string, Map<string, (Result | Error)[]>>();

  add(broker: string, name: string, result: Result | Error, ms: number) {
    const byBroker = this.#results.get(name) ?? new Map<string, (Result | Error)[]>();
    this.#results.set(name, byBroker.set(broker, [...(byBroker.get(broker) ?? []), result]));
    const text =
      result instanceof Error
        ? `FAILED: ${result.message}`
        : `${cellOf([result])}, ${format(result.cpu)} µs each, publisher ${format(result.published.memory)} MB ${remarksOn(broker, name, [result])}`;
    console.error(`  ${broker}, ${name} (${format(ms / 1000)} s): ${text}`);
  }

  markdown(rounds: number) {
    const remarks: string[] = [];
    const rows = [...this.#results].map(([name, byBroker]) => {
      const { label, events } = cases[name];
      const cells = [...byBroker].map(([broker, results]) => {
        const failure = results.find((result) => result instanceof Error);
        const remark = failure?.message ?? remarksOn(broker, name, results as Result[]);
        if (remark) remarks.push(`- ${label}, on ${BROKER_NAMES[broker]}: ${remark}.`);
        return failure ? "**failed**" : cellOf(results as Result[]);
      });
      return [label, format(events), ...cells];
    });
    const brokers = [...([...this.#results.values()][0]?.keys() ?? [])].map((broker) => BROKER_NAMES[broker]);
    const method = `${rounds === 1 ? "One round" : `Medians of ${rounds} rounds`}, on ${machine}.`;
    const legend = `Each cell is events published a second / consumed a second / a consumer's peak MB, in bold from ${MEMORY_LIMIT}.`;
    return [`${method}\n${legend}`, markdownTable(["Case", "Events", ...brokers], rows), remarks.join("\n")].join(
      "\n\n",
    );
  }
}
