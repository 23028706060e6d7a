import { type Bus, createBus, defineEvent, type EventDefinition } from "../../dist/index.js";
import { fromUrl } from "../../dist/url.js";
import type { Payload } from "../contender.ts";
import type { Case } from "./cases.ts";

/** The argument of a publisher's or a consumer's process. */
export interface Task {
  readonly name: string;
  readonly url: string;
  readonly namespace: string;
  /** PostgreSQL, for the outbox and the inbox. */
  readonly storeUrl: string | undefined;
}

export const task: Task = JSON.parse(process.argv[2]);

export async function eventOf({ schema, unkeyed, gate }: Case): Promise<EventDefinition<Payload>> {
  const z = schema ? (await import("zod")).z : undefined;
  return defineEvent("bench.event", {
    schema: z?.object({ key: z.string(), version: z.number().int(), index: z.number().int(), text: z.string() }),
    key: unkeyed ? undefined : ({ key }: Payload) => key,
    version: gate ? ({ version }: Payload) => version : undefined,
  });
}

/** Every span is sampled and batched, and then dropped in the place of an export. */
async function tracing() {
  const { context, trace } = await import("@opentelemetry/api");
  const { AsyncLocalStorageContextManager } = await import("@opentelemetry/context-async-hooks");
  const { BasicTracerProvider, BatchSpanProcessor } = await import("@opentelemetry/sdk-trace-base");
  const exporter = {
    export: (_: unknown, done: (result: { code: 0 }) => void) => done({ code: 0 }),
    async shutdown() {},
  };
  context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
  trace.setGlobalTracerProvider(new BasicTracerProvider({ spanProcessors: [new BatchSpanProcessor(exporter)] }));
  return (await import("../../dist/otel/index.js")).telemetry();
}

export async function busFor(subject: Case) {
  const pool = task.storeUrl ? new (await import("pg")).Pool({ connectionString: task.storeUrl }) : undefined;
  const bus = createBus({
    transport: fromUrl(task.url),
    namespace: task.namespace,
    partitions: (task.url.startsWith("amqp:") && subject.rabbitPartitions) || subject.partitions,
    middleware: subject.tracing ? [await tracing()] : [],
    store: pool && (await import("../../dist/transports/postgres/index.js")).postgresStore(pool),
  });
  return { bus, pool };
}

export function groupsOf(bus: Bus, { groups, concurrency, inbox }: Case) {
  return Array.from({ length: groups }, (_, group) => bus.group(`group-${group}`, { concurrency, inbox }));
}
