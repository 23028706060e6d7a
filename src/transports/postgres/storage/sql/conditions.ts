export const OF_GROUP = "namespace = $1 AND group_name = $2";
