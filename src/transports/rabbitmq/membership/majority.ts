import { LanebusError } from "../../../errors.ts";
import { endsWithin, every } from "../../../support/time.ts";
import type { ManagedChannel } from "../client/managed-channel.ts";
import type { Session } from "../client/session.ts";
import { LAYOUT_KEY } from "../state/layout.ts";

const CHECK_INTERVAL = 5000;
/** Longer than an election. With the interval, it is well short of the 45 s after which nodes give up on a silent one. */
const ANSWER_TIME = 20_000;

/**
 * Under Khepri, a node that is cut off from its cluster keeps its clients, and answers the lease's requests, while the
 * other nodes give its consumers' events to others. So while `ownsQueues`, this drops a connection whose node cannot write.
 */
export function watchMajority(
  { connection, names, closed }: Pick<Session, "connection" | "names" | "closed">,
  ownsQueues: () => boolean,
): Promise<void> {
  const check = async (channel: ManagedChannel): Promise<void> => {
    if (!mayUseKhepri(channel)) return;
    // The binding is there already, but a majority must agree all the same.
    const write = channel.race(channel.amqp.bindQueue(names.own(LAYOUT_KEY), names.control, LAYOUT_KEY));
    if (!(await endsWithin(ANSWER_TIME, write))) connection.drop(noMajority());
  };
  return every(CHECK_INTERVAL, closed, async () => ownsQueues() && connection.use(check));
}

/** It is the default from 4.2 on. Mnesia makes every node's writes wait for a silent one, so there this would tell nothing. */
function mayUseKhepri({ amqp }: ManagedChannel): boolean {
  const [major = 0, minor = 0] = String(amqp.connection.serverProperties.version).split(".").map(Number);
  return major > 4 || (major === 4 && minor >= 2);
}

function noMajority(): LanebusError {
  return new LanebusError(
    "OWNERSHIP_LOST",
    `This instance's RabbitMQ node has reached no majority of its cluster for ${ANSWER_TIME} ms. The events in hand will be delivered again. Check the nodes, and the network between them.`,
  );
}
