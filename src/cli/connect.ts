import { type Bus, createBus, type GroupSummary, type LanebusError, type Store, type Transport } from "../index.ts";
import { fromUrl } from "../url.ts";
import { Failure, failureOf } from "./failure.ts";
import { printNotice } from "./terminal.ts";

const NO_ANSWER = "The broker has stopped answering, and is being retried. Check that it is running and reachable.";

export interface GlobalOptions {
  url?: string;
  namespace: string;
  json?: boolean;
  // Only some commands have these.
  store?: string;
  all?: boolean;
  yes?: boolean;
}

export function transportOf({ url }: GlobalOptions): Transport {
  if (!url) throw new Failure("USAGE", "Name the broker with --url or LANEBUS_URL, such as nats://localhost:4222.");
  if (/^memory:/i.test(url)) throw new Failure("USAGE", "A memory broker exists only inside its own process.");
  try {
    return fromUrl(url);
  } catch (error) {
    const { code, message } = failureOf(error);
    const reworded = message.replace("The URL for fromUrl()", "The broker's URL");
    throw new Failure(code, reworded.replace(/memory:\/\/, | \(In a bundle.*/, ""));
  }
}

function storeOf({ store }: GlobalOptions): Store | undefined {
  if (!store) return undefined;
  if (/^postgres(ql)?:\/\//i.test(store)) return fromUrl(store).store;
  // Here the URL names the store's own file. That of the events is never opened.
  if (/^sqlite:/i.test(store))
    return fromUrl(store.replaceAll("&", "%26").replace(/^sqlite:(\/\/)?/i, "sqlite:unused?store=")).store;
  throw new Failure("USAGE", "The store's URL must begin with postgres://, postgresql:// or sqlite:.");
}

/** Runs `work` on a bus that creates no namespace. */
export async function withBus<T>(
  options: GlobalOptions,
  work: (bus: Bus) => Promise<T>,
  transport: Transport = transportOf(options),
): Promise<T> {
  // The command holds no events, so a lost lease tells it only of the outage.
  const warn = ({ err }: { err?: LanebusError }, message: string): void =>
    printNotice(options, err?.code === "OWNERSHIP_LOST" ? NO_ANSWER : message);
  const { namespace } = options;
  const logger = { warn, error: warn };
  const bus = createBus({
    transport,
    store: storeOf(options),
    namespace,
    createNamespace: false,
    service: "lanebus-cli",
    logger,
  });
  try {
    return await work(bus);
  } finally {
    await bus.stop();
  }
}

/** It asks the broker first, so a mistyped namespace is an error and not an empty store. */
export function withStore(options: GlobalOptions, work: (bus: Bus) => Promise<void>): Promise<void> {
  return withBus(options, async (bus) => {
    if ((await bus.stats()).outbox) return work(bus);
    throw new Failure("USAGE", "Name the store's PostgreSQL or SQLite database with --store or LANEBUS_STORE_URL.");
  });
}

export async function findGroup(bus: Bus, name: string): Promise<GroupSummary> {
  const group = (await bus.stats()).groups.find((each) => each.name === name);
  if (!group) throw new Failure("UNKNOWN_GROUP", `There is no group "${name}" in this namespace. See lanebus groups.`);
  return group;
}
