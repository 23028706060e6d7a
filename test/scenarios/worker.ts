/** An instance of group "g", for the scenarios that kill, freeze or outlive a process. */
import { createInterface } from "node:readline";
import {
  type BatchContext,
  type Context,
  createBus,
  type GroupOptions,
  type PublishOptions,
  RetryableError,
} from "../../src/index.ts";
import { systemClock } from "../../src/support/clock.ts";
import { after, sleep } from "../../src/support/time.ts";
import { Keyed, Loose, type Step } from "../../src/testing/conformance/rig.ts";
import { fromUrl } from "../../src/url.ts";

export interface Plan {
  url: string;
  namespace: string;
  group?: GroupOptions;
  /** Takes its events with `onBatch`, and goes through each batch in order. */
  batched?: boolean;
  /** What the handler does for step 1 of a key. By default it takes a moment, and succeeds. */
  quirks?: Record<string, "hang" | "crash" | "block" | "await-thaw" | { retryAfter: number }>;
  /** Milliseconds by which this process's calendar clock is wrong. */
  skew?: number;
}

export type Command =
  { publish: Step; options?: PublishOptions } | { stop: number } | { skew: number } | { dieReplaying: string };

export interface Report extends Partial<Step> {
  what: "started" | "begin" | "end" | "aborted" | "error" | "publishing" | "published" | "stopping" | "stopped";
  /** By the monotonic clock, which the processes of one machine share. */
  at: number;
  attempt?: number;
  code?: string;
}

function say(what: Report["what"], details?: Partial<Report>) {
  console.log(JSON.stringify({ what, at: Number(process.hrtime.bigint()) / 1e6, ...details }));
}

function skewClock(skew: number) {
  const trueNow = Date.now;
  Date.now = () => trueNow() + skew;
  globalThis.Date = new Proxy(Date, {
    construct: (target, args) => Reflect.construct(target, args.length > 0 ? args : [Date.now()]),
  });
  Object.defineProperty(performance, "timeOrigin", { value: performance.timeOrigin + skew, configurable: true });
}

/** Its timer is the first due after a freeze, so it resolves before the bus has had a turn. */
async function thaw() {
  for (let before = performance.now(); performance.now() - before < 4000; await sleep(5)) before = performance.now();
}

const plan = JSON.parse(process.argv[2] as string) as Plan;
if (plan.skew) skewClock(plan.skew);

const bus = createBus({
  transport: fromUrl(plan.url),
  namespace: plan.namespace,
  // The minute before a suspect's last start would only lengthen the test.
  clock: { ...systemClock, after: (ms, action) => after(ms === 60_000 ? 2000 : ms, action) },
  hooks: { onError: ({ code }) => say("error", { code }) },
});

async function handle(data: unknown, { attempt, signal }: Context) {
  const step = data as Step;
  const quirk = step.n === 1 ? plan.quirks?.[step.key] : undefined;
  say("begin", { ...step, attempt });
  if (quirk === "crash") process.kill(process.pid, "SIGKILL");
  if (quirk === "block") Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1000);
  if (typeof quirk === "object" && attempt === 1) throw new RetryableError("Not yet", { delay: quirk.retryAfter });
  await (quirk === "await-thaw" ? thaw() : sleep(quirk === "hang" ? 600_000 : 5, signal));
  if (signal.aborted) say("aborted", { ...step, code: signal.reason.code });
  else say("end", { ...step, attempt });
}

async function handleEach(_: unknown, { events }: BatchContext) {
  for (const ctx of events) await handle(ctx.data, ctx);
}

const group = bus.group("g", plan.group);
if (plan.batched) group.onBatch("step.*", handleEach);
else group.on("step.*", handle);

async function obey(command: Command) {
  if ("skew" in command) return skewClock(command.skew);
  if ("stop" in command) {
    say("stopping");
    await bus.stop({ timeout: command.stop });
    return say("stopped");
  }
  if ("dieReplaying" in command) {
    // After the first page is sent, and before it is removed.
    const onProgress = () => process.kill(process.pid, "SIGKILL");
    return void (await bus.deadLetters(command.dieReplaying).replay("all", { onProgress }));
  }
  const step = command.publish;
  say("publishing", step);
  await bus.publish(step.key.startsWith("loose") ? Loose : Keyed, step, command.options).then(
    () => say("published", step),
    ({ code }) => say("error", { ...step, code }),
  );
}

createInterface(process.stdin)
  .on("line", (line) => obey(JSON.parse(line)))
  .on("close", () => process.exit(1));
// Only the bus may keep this process alive.
process.stdin.unref();

await bus.start().then(
  () => say("started"),
  ({ code }) => say("error", { code }),
);
