/** Takes one contender's figures, in a process of its own so that it inherits no other's heap. */

import { fork } from "node:child_process";
import type { BrokerBench, Client, Contender, WorkloadName } from "./contender.ts";
import { nextTurn } from "./turns.ts";
import type { Run } from "./workload.ts";
import { workloads } from "./workloads.ts";

export interface Task {
  readonly broker: string;
  readonly contender: string;
  readonly workloads: readonly WorkloadName[];
  readonly step: "prepare" | "measure" | "assist";
  /** Which of the assistants this is. */
  readonly assistant?: number;
  readonly url: string;
  /** Letters and digits, unique to the task. */
  readonly name: string;
}

const task: Task = JSON.parse(process.argv[2]);
const bench: BrokerBench = (await import(`./brokers/${task.broker}.ts`)).default;
const contender = bench.contenders.find((each) => each.name === task.contender) as Contender;
const warm = new Set<boolean>();
// So that a run that fails leaves no assistant behind.
process.once("disconnect", () => process.exit(1));

function startAssistant(assistant: number) {
  const child = fork(process.argv[1], [JSON.stringify({ ...task, step: "assist", assistant })]);
  return child.once("exit", (code) => code === 0 || process.exit(1));
}

for (const [number, workload] of task.workloads.entries()) {
  const clients: Client[] = [];
  const run: Run = {
    contender,
    url: task.url,
    name: `${task.name}n${number}`,
    nextTurn,
    startAssistant,
    async open(ordered, hearing, suffix = "") {
      const name = `${task.name}n${number}${suffix}`;
      clients.push(await contender.open({ url: task.url, name, ordered, hearing, warmUp: false }));
      return clients.at(-1) as Client;
    },
    async warmUp(ordered, work) {
      if (warm.has(ordered)) return;
      warm.add(ordered);
      const name = `${task.name}w${task.assistant ?? number}`;
      const client = await contender.open({ url: task.url, name, ordered, warmUp: true });
      await work(client);
      await client.close();
    },
  };
  const figure = await workloads[workload][task.step]?.(run, task.assistant ?? 0);
  await Promise.all(clients.map((client) => client.close()));
  if (figure) await new Promise((sent) => process.send?.({ workload, figure }, sent));
}
process.exit(0);
