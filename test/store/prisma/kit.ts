import { PrismaPg } from "@prisma/adapter-pg";
import type { Bus } from "../../../src/index.ts";
import { fromPrisma, type OrmOptions } from "../../../src/orm/index.ts";
import { type Prisma, PrismaClient } from "./generated/client.ts";

export function prismaKit(url: string) {
  const prisma = new PrismaClient({ adapter: new PrismaPg({ connectionString: url }) });
  return {
    root: prisma,
    adapt: (client: Prisma.TransactionClient, options?: OrmOptions) => fromPrisma(client, options),
    transaction: (work: (tx: Prisma.TransactionClient) => Promise<void>) => prisma.$transaction(work),
    save: (tx: Prisma.TransactionClient, n: number) => tx.note.create({ data: { n } }),
    sql: (tx: Prisma.TransactionClient, text: string) => tx.$queryRawUnsafe(text),
    close: () => prisma.$disconnect(),
  };
}

/** Only compiled. */
export function types(bus: Bus, prisma: PrismaClient) {
  bus.group("g", { inbox: fromPrisma(prisma) }).on("*", async (_, { tx }) => {
    await prismaKit("").save(tx, 1);
    // @ts-expect-error: the model's types hold
    await tx.note.create({ data: { n: "1" } });
    // @ts-expect-error: it is a transaction's client
    await tx.$disconnect();
  });
  bus.group("h", { inbox: fromPrisma(prisma.$extends({})) }).on("*", (_, { tx }) => tx.note.count());
}
