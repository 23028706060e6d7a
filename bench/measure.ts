/** Takes one contender's figures, in a process of its own so that it inherits no other's heap. */

import type { BrokerBench, Client, Contender, WorkloadName } from "./contender.ts";
import { nextTurn } from "./turns.ts";
import { type Run, workloads } from "./workloads.ts";

export interface Task {
  readonly broker: string;
  readonly contender: string;
  readonly workloads: readonly WorkloadName[];
  readonly step: "prepare" | "measure";
  readonly url: string;
  /** Letters and digits, unique to the task. */
  readonly name: string;
}

const task: Task = JSON.parse(process.argv[2]);
const bench: BrokerBench = (await import(`./brokers/${task.broker}.ts`)).default;
const contender = bench.contenders.find((each) => each.name === task.contender) as Contender;
const warm = new Set<boolean>();

for (const [number, workload] of task.workloads.entries()) {
  const clients: Client[] = [];
  const run: Run = {
    contender,
    nextTurn,
    async open(ordered) {
      clients.push(await contender.open({ url: task.url, name: `${task.name}n${number}`, ordered, warmUp: false }));
      return clients.at(-1) as Client;
    },
    async warmUp(ordered, work) {
      if (warm.has(ordered)) return;
      warm.add(ordered);
      const client = await contender.open({ url: task.url, name: `${task.name}w${number}`, ordered, warmUp: true });
      await work(client);
      await client.close();
    },
  };
  const figure = await workloads[workload][task.step]?.(run);
  await Promise.all(clients.map((client) => client.close()));
  if (figure) await new Promise((sent) => process.send?.({ workload, figure }, sent));
}
process.exit(0);
