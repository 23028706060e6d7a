import { type ConnectionOptions, connect, type NatsConnection, TimeoutError } from "@nats-io/transport-node";
import { LanebusError } from "../../../errors.ts";
import { messageOf } from "../../../support/describe.ts";
import { translate } from "./errors.ts";
import { closingUnusedSockets, superviseRedials } from "./internals.ts";

/** The client's defaults give up after ten reconnects, and take minutes to notice a dead link. */
const RESILIENCE: ConnectionOptions = {
  maxReconnectAttempts: -1,
  reconnectTimeWait: 250,
  reconnectJitterTLS: 100,
  ignoreAuthErrorAbort: true,
  pingInterval: 1500,
  maxPingOut: 2,
  timeout: 5000,
  noAsyncTraces: true,
};

export async function dial(options: ConnectionOptions, name: string): Promise<NatsConnection> {
  try {
    const nc = await closingUnusedSockets(() => connect({ ...options, ...RESILIENCE, name }));
    superviseRedials(nc);
    return nc;
  } catch (cause) {
    const error = translate(cause);
    if (error.code !== "UNAVAILABLE") throw error;
    // The client misses the alert with which a server turns a certificate down, and waits.
    const hint = options.tls && cause instanceof TimeoutError ? " (as when the client's certificate is refused)" : "";
    const message = `Could not connect to NATS at ${options.servers}: ${messageOf(cause)}${hint}. Check the address, the TLS settings, and that the server is running.`;
    throw new LanebusError("UNAVAILABLE", message, { cause });
  }
}
