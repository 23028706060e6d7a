/** Adapters for ORMs on PostgreSQL. They import none: each works through the client that it is given. */
export type { OrmOptions } from "./adapter.ts";
export { fromDrizzle } from "./drizzle.ts";
export { fromKnex } from "./knex.ts";
export { fromKysely } from "./kysely.ts";
export { fromPrisma } from "./prisma.ts";
export { fromTypeOrm } from "./typeorm.ts";
