/** Groups that each hear one type of many, against one group that hears them all. */
import type { ChildProcess } from "node:child_process";
import { once } from "node:events";
import { cpus } from "node:os";
import { type Client, type Hearing, TYPES, typeOf } from "./contender.ts";
import { perSecond, timed } from "./figures.ts";
import { publishAll, traffic } from "./traffic.ts";
import type { Figure, Run, Workload } from "./workload.ts";

const EVENTS = Number(process.env.CHOOSY_EVENTS ?? 60_000);
const KEYS = 1000;

const everyType = Array.from({ length: TYPES }, (_, type) => type);
const ONE_FOR_ALL: Hearing = [everyType];
const ONE_FOR_EACH: Hearing = everyType.map((type) => [type]);

function* eventsOfType(type: number) {
  for (const payload of traffic(EVENTS, KEYS)) if (typeOf(payload) === type) yield payload;
}

/** Gives the processor time that it took this process, in microseconds. */
async function drain(client: Client, hearing: Hearing, ordered = true) {
  const before = process.cpuUsage();
  const groupOf = new Map(hearing.flatMap((types, group) => types.map((type) => [type, group])));
  const versions = hearing.map(() => new Map<string, number>());
  let missing = (EVENTS * groupOf.size) / TYPES;
  await new Promise<void>((resolve, reject) => {
    const consuming = client.consume((payload) => {
      const { key, version } = payload;
      const ofGroup = versions[groupOf.get(typeOf(payload)) as number];
      if (ordered && version <= (ofGroup.get(key) ?? 0))
        reject(new Error(`Version ${version} of ${key} came late, or twice`));
      ofGroup.set(key, version);
      if (--missing === 0) resolve();
    });
    consuming.catch(reject);
  });
  const { user, system } = process.cpuUsage(before);
  return user + system;
}

/** In microseconds, over all cores. */
const machineTime = () => cpus().reduce((sum, { times }) => sum + 1000 * (times.user + times.nice + times.sys), 0);

async function figureOf(draining: () => Promise<number>): Promise<Figure> {
  const before = machineTime();
  let consumers = 0;
  const ms = await timed(async () => {
    consumers = await draining();
  });
  return { value: perSecond(EVENTS, ms), parts: [consumers / EVENTS, (machineTime() - before) / EVENTS] };
}

const common = {
  unit: "events/s",
  parts: "µs an event in the consumers / in all",
  better: "higher",
  alone: true,
} as const;

export function choosyWorkloads(warmUp: (run: Run, ordered: boolean) => Promise<void>) {
  const inOneProcess = (hearing: Hearing, ordered: boolean): Workload => ({
    ...common,
    async measure(run) {
      await warmUp(run, ordered);
      const client = await run.open(ordered, hearing);
      await publishAll(client, traffic(EVENTS, KEYS));
      return figureOf(() => drain(client, hearing, ordered));
    },
  });
  /** `unshared` gives each group a namespace with only its own events, which no filter could improve on. */
  const apart = (unshared: boolean): Workload => ({
    ...common,
    once: "working",
    async measure(run) {
      const assistants = ONE_FOR_EACH.map((_, number) => run.startAssistant(number));
      const ask = async (child: ChildProcess) => {
        child.send("go on");
        return (await once(child, "message"))[0] as number;
      };
      await Promise.all(assistants.map((each) => once(each, "message")));
      // All at once, they would starve the broker.
      for (const each of assistants) await ask(each);
      await Promise.all(assistants.map(ask));
      if (!unshared) await publishAll(await run.open(true, []), traffic(EVENTS, KEYS));
      const figure = await figureOf(async () => {
        return (await Promise.all(assistants.map(ask))).reduce((sum, time) => sum + time);
      });
      await Promise.all(assistants.map((each) => each.send("end") && once(each, "exit")));
      return figure;
    },
    async assist(run, number) {
      const hearing = [ONE_FOR_EACH[number]];
      const tell = (answer: number) => process.send?.(answer) && once(process, "message");
      await tell(0);
      await warmUp(run, true);
      await tell(0);
      const client = await run.open(true, hearing, unshared ? `g${number}` : "");
      if (unshared) await publishAll(client, eventsOfType(number));
      await tell(0);
      await tell(await drain(client, hearing));
    },
  });
  return {
    "hears-all": inOneProcess(ONE_FOR_ALL, true),
    choosy: inOneProcess(ONE_FOR_EACH, true),
    "choosy-apart": apart(false),
    "unshared-apart": apart(true),
    "hears-all-unkeyed": inOneProcess(ONE_FOR_ALL, false),
    "choosy-unkeyed": inOneProcess(ONE_FOR_EACH, false),
  };
}
