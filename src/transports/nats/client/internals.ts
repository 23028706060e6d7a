/** Every use of what the NATS client and server do not document. A test fails when one of these changes. */
import { AsyncLocalStorage } from "node:async_hooks";
import { subscribe, unsubscribe } from "node:diagnostics_channel";
import type { Socket } from "node:net";
import type { StoredMsg } from "@nats-io/jetstream";
import { type Msg, type MsgHdrs, MsgHdrsImpl, type NatsConnection, type Status } from "@nats-io/transport-node";
import { endsWithin } from "../../../support/time.ts";

const CLOSE_TIME = 100;
const LETTER_S = "s".charCodeAt(0);

/**
 * The client holds on to the sockets of dead links, which delays a redial and keeps the process alive. On connections
 * that lanebus has opened itself, it lets go of them through these.
 */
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
export async function closeSockets(nc: NatsConnection): Promise<void> {
  await endsWithin(CLOSE_TIME, nc.close());
  (nc as Internals).protocol?.transport?.discard?.();
  redials.get(nc)?.destroy();
}

/** The only way to end the iterator of a connection that stays open. */
export function stopStatuses(statuses: AsyncIterable<Status>): void {
  (statuses as unknown as { stop(): void }).stop();
}

/** The bytes that the server charges to a pull. The client's own JetStream code uses this method too. */
export function sizeOf(message: Msg): number {
  return (message as Msg & { size(): number }).size();
}

/** Spares the parsing: a stored message is answered with `{"stream":…`, and a refused one with `{"error":…`. */
export function isPubAck(reply: Msg): boolean {
  return reply.data[2] === LETTER_S;
}

/** As a delivery's would be, in all that an ack or `stampOf` needs. The server ignores a nak with it. */
export function ackSubjectOf(stream: string, consumer: string, sequence: number, timestamp: string): string {
  const fraction = /\.(\d+)/.exec(timestamp)?.[1] ?? "";
  const seconds = Math.floor(Date.parse(timestamp) / 1000);
  return `$JS.ACK.${stream}.${consumer}.1.${sequence}.0.${seconds}${fraction.padEnd(9, "0")}.0`;
}

/** The client's own encoding allocates memory for each message, where a Buffer comes from a pool. */
export class PooledHeaders extends MsgHdrsImpl {
  override encode(): Uint8Array {
    return Buffer.from(this.toString());
  }
}

/** Takes any name and any value, unlike `append`. */
export function uncheckedHeaders(entries: Iterable<readonly [name: string, value: string]>): MsgHdrs {
  const result = new MsgHdrsImpl();
  for (const [name, value] of entries) result.headers.set(name, [...result.values(name), value]);
  return result;
}

function parseHeaders(block: Uint8Array): MsgHdrs {
  const lines = Buffer.from(block).toString().split("\r\n").slice(1);
  const fields = lines.map((line) => /^([^:]*):(.*)$/s.exec(line)).filter((field) => field !== null);
  return uncheckedHeaders(fields.map(([, name = "", value = ""]) => [name, value.trim()]));
}

/** The server stores any header, but the client's getter throws on some, such as one with a space in its name. */
export function readHeaders(message: { readonly headers?: MsgHdrs | undefined }): MsgHdrs | undefined {
  try {
    return message.headers;
  } catch {
    const { _rdata, _msg } = message as { _rdata: Uint8Array; _msg: { hdr: number } };
    return parseHeaders(_rdata.subarray(0, _msg.hdr));
  }
}

/** As `readHeaders`, for a message that was asked for by its sequence. */
export function readStoredHeaders(stored: StoredMsg): MsgHdrs {
  try {
    return stored.header;
  } catch {
    const { smr } = stored as StoredMsg & { smr: { message: { hdrs: string } } };
    return parseHeaders(Buffer.from(smr.message.hdrs, "base64"));
  }
}
