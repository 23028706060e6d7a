import { type Bus, type Connection, defineEvent, type Metadata, type Published, type Transport } from "../index.ts";
import { describe } from "../support/describe.ts";
import { type GlobalOptions, transportOf, withBus } from "./connect.ts";
import { Failure } from "./failure.ts";
import { LineSource, parseJson } from "./json-lines.ts";
import { withProgress } from "./progress.ts";
import { publishEach } from "./publish-lines.ts";
import { interruptibly, printResult } from "./terminal.ts";
import { counted } from "./text.ts";

interface PublishOptions extends GlobalOptions {
  file?: string;
  key?: string;
  keyField?: string;
  versionField?: string;
  revision?: number;
  metadata?: string;
  id?: string;
  delay?: number;
  ttl?: number;
  to?: string;
  dryRun?: boolean;
}

type Sender = (bus: Bus, data: unknown) => Promise<Published>;

function fieldOf(data: unknown, path: string): unknown {
  const value = path
    .split(".")
    .reduce<unknown>((owner, name) => (owner as Record<string, unknown> | null)?.[name], data);
  if (typeof value === "string" || typeof value === "number") return value;
  throw new Failure("INVALID_DATA", `The data has no string or number at "${path}".`);
}

function versionOf(data: unknown, path: string): number {
  const value = fieldOf(data, path);
  if (Number.isSafeInteger(value)) return value as number;
  throw new Failure(
    "INVALID_DATA",
    `The version at "${path}" must be a whole number with no quotes, not ${describe(value)}.`,
  );
}

function senderOf(type: string, options: PublishOptions): Sender {
  const { key, keyField, versionField, revision, id, delay, ttl, to } = options;
  const metadata = options.metadata === undefined ? undefined : (parseJson(options.metadata, "--metadata") as Metadata);
  const version = versionField === undefined ? undefined : (data: unknown) => versionOf(data, versionField);
  const keyOf = (data: unknown) => (keyField === undefined ? key : (fieldOf(data, keyField) as string));
  const event = defineEvent(type, { version, revision });
  return (bus, data) => {
    // The bus would only say that the function threw.
    version?.(data);
    const settings = { key: keyOf(data), metadata, id, delay, ttl };
    return to === undefined ? bus.publish(event, data, settings) : bus.send(to, event, data, settings);
  };
}

/** A bus on this applies every check, with the broker's own limits, and then throws the events away. */
function discarding(connection: Connection): Connection {
  const append: Connection["append"] = async (batch) => batch.map(() => undefined);
  return new Proxy(connection, {
    get(target, name: keyof Connection) {
      const member = name === "append" ? append : target[name];
      return typeof member === "function" ? member.bind(target) : member;
    },
  });
}

function withPublisher<T>(options: PublishOptions, dryRun: boolean, work: (bus: Bus) => Promise<T>): Promise<T> {
  const real = transportOf(options);
  // It has no store, so that this process does not begin to relay the services' outbox.
  const transport: Transport = {
    name: real.name,
    open: (settings) => (dryRun ? real.open(settings).then(discarding) : real.open(settings)),
  };
  const connected = async (bus: Bus): Promise<T> => {
    // A publish would wait out a wrong address as if it were an outage.
    await bus.setup();
    if (dryRun && options.to !== undefined) await bus.deadLetters(options.to).list({ limit: 1 });
    return work(bus);
  };
  return withBus(options, connected, transport);
}

function printChecked(options: PublishOptions, count: number): Promise<void> {
  return printResult(options, { checked: count, published: 0 }, `Checked ${counted(count, "event")}; published none.`);
}

async function publishLines(source: LineSource, send: Sender, options: PublishOptions): Promise<void> {
  const size = (): number => source.size;
  let sawArray = false;
  const check = (bus: Bus, data: unknown): Promise<Published> => {
    sawArray ||= Array.isArray(data);
    return send(bus, data);
  };
  const checked = await withPublisher(options, true, (bus) =>
    withProgress("Checking", size, (advance) => publishEach(source, (data) => check(bus, data), advance)),
  );
  if (sawArray && checked.count + (checked.failure ? 1 : 0) === 1) {
    const remedy = "For an event from each item, convert with jq -c '.[]'. For one event, give it as an argument.";
    throw new Failure("INVALID_DATA", `The input is one JSON array, so nothing was published. ${remedy}`);
  }
  if (checked.failure) {
    const { code, line, message } = checked.failure;
    throw new Failure(code, `Line ${line}: ${message} Nothing was published.`);
  }
  if (options.dryRun) return printChecked(options, checked.count);
  const { count, lastLine, failure } = await withPublisher(options, false, (bus) =>
    withProgress("Publishing", size, (advance) =>
      interruptibly((signal) => publishEach(source, (data) => send(bus, data), advance, signal)),
    ),
  );
  const outcome = `Published ${counted(count, "event")}`;
  if (failure) {
    const extent = `all before that line, and none after line ${lastLine}`;
    throw new Failure(failure.code, `Line ${failure.line}: ${failure.message} ${outcome}: ${extent}.`);
  }
  if (count < checked.count) throw new Failure("INTERRUPTED", `Interrupted. ${outcome}, through line ${lastLine}.`);
  await printResult(options, { published: count }, `${outcome}.`);
}

export async function publish(type: string, json: string | undefined, options: PublishOptions): Promise<void> {
  const { file, dryRun = false } = options;
  const send = senderOf(type, options);
  if (json !== undefined) {
    if (file !== undefined) throw new Failure("USAGE", "Give the event's data or --file; not both.");
    if (/\.(jsonl?|ndjson)$/i.test(json)) throw new Failure("USAGE", `To publish a file, write --file ${json}.`);
    const data = parseJson(json, "The event's data");
    const { id } = await withPublisher(options, dryRun, (bus) => send(bus, data));
    return dryRun
      ? printChecked(options, 1)
      : printResult(options, { published: 1, id }, `Published ${type} as ${id}.`);
  }
  if (options.id !== undefined) throw new Failure("USAGE", "--id is for a single event, whose data is an argument.");
  if (file === undefined && process.stdin.isTTY) {
    throw new Failure("USAGE", "Give the event's data as JSON, or JSON lines with --file or through a pipe.");
  }
  const source = await LineSource.open(file ?? "-");
  await publishLines(source, send, options).finally(() => source.close());
}
