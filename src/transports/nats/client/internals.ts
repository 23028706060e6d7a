/**
 * The client holds on to the sockets of dead links, which delays a redial and keeps the process alive. These functions
 * let go of them for it, on connections that lanebus has opened itself.
 */
import { AsyncLocalStorage } from "node:async_hooks";
import { subscribe, unsubscribe } from "node:diagnostics_channel";
import type { Socket } from "node:net";
import type { NatsConnection } from "@nats-io/transport-node";
import { endsWithin } from "../../../support/time.ts";

const CLOSE_TIME = 100;

/** What the client's types hide. Every part is optional, so that a client that changes them is only slower to let go. */
interface Internals {
  protocol?: { transport?: { socket?: Socket; discard?(): void }; dial?(server: unknown): Promise<void> };
}

/** Each connection's latest redial. The client keeps no hold on a socket until it has connected. */
const redials = new WeakMap<NatsConnection, Socket>();

/** Tells of every TCP client socket that the process creates, until the returned function is called. */
function onNewSocket(listener: (socket: Socket) => unknown): () => void {
  const onMessage = (message: unknown): unknown => listener((message as { socket: Socket }).socket);
  subscribe("net.client.socket", onMessage);
  return () => unsubscribe("net.client.socket", onMessage);
}

/** For a first dial, which gives nothing to close if the server never greets it. */
export async function closingUnusedSockets<T>(work: () => Promise<T>): Promise<T> {
  const sockets: Socket[] = [];
  const inWork = new AsyncLocalStorage<true>();
  const stopListening = onNewSocket((socket) => inWork.getStore() && sockets.push(socket));
  try {
    return await inWork.run(true, work);
  } finally {
    stopListening();
    inWork.disable();
    for (const socket of sockets) if (socket.bytesRead === 0 && !socket.bytesWritten) socket.destroy();
  }
}

/** Ends each redial when the next begins, and starts none once the connection is closed. */
export function superviseRedials(nc: NatsConnection): void {
  const { protocol } = nc as Internals;
  const dial = protocol?.dial?.bind(protocol);
  if (!protocol || !dial) return;
  protocol.dial = (server) => {
    redials.get(nc)?.destroy();
    if (nc.isClosed()) return Promise.reject(new Error("The connection is closed"));
    // The socket is created before the dial's first await.
    const stopListening = onNewSocket((socket) => redials.set(nc, socket));
    const dialling = dial(server);
    stopListening();
    return dialling;
  };
}

/** The client redials only once its writes have drained, which on a dead link takes the system many minutes. */
export function dropStaleSocket(nc: NatsConnection): void {
  (nc as Internals).protocol?.transport?.socket?.destroy();
}

/** The client's own `close` waits for its writes too, and lets a redial that is under way go on. */
export async function hangUp(nc: NatsConnection): Promise<void> {
  await endsWithin(CLOSE_TIME, nc.close());
  (nc as Internals).protocol?.transport?.discard?.();
  redials.get(nc)?.destroy();
}
