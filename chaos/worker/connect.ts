import type { Transport } from "../../src/index.ts";
import type { TransportName } from "./plan.ts";

export async function transportTo(name: TransportName, urls: readonly string[]): Promise<Transport> {
  if (name === "nats") return (await import("../../src/transports/nats/index.ts")).nats({ url: urls });
  if (name === "rabbitmq") return (await import("../../src/transports/rabbitmq/index.ts")).rabbitmq({ url: urls });
  if (name === "sqlite") return (await import("../../src/transports/sqlite/index.ts")).sqlite(urls[0] as string);
  return (await import("../../src/transports/postgres/index.ts")).postgres(urls[0]);
}
