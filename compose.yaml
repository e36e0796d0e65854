# A server and three sites on one machine. Each site gets only its own key and images. See docs/service.md.
name: fedprompt

x-common: &common
  build: .
  user: ${OWNER:?set OWNER to the UID:GID that owns the folder named service}
  init: true
  restart: on-failure:5
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-site: &site
  <<: *common
  command: site --server server:9092 --key /site.key --data /data --output-dir /state/run ${SITE_ARGS:-}

services:
  keys:
    <<: *common
    profiles: [tools]
    restart: "no"
    network_mode: none
    command: keys /keys east north south --host server
    volumes:
      - ./service/keys:/keys

  server:
    <<: *common
    command: server --keys /keys --output-dir /state/run ${SERVER_ARGS:-}
    volumes:
      - ./service/keys:/keys:ro
      - ./service/server:/state

  east:
    <<: *site
    volumes:
      - ./service/keys/to-send/east.key:/site.key:ro
      - ${IMAGES:-./service/images}/east:/data:ro
      - ./service/east:/state

  north:
    <<: *site
    volumes:
      - ./service/keys/to-send/north.key:/site.key:ro
      - ${IMAGES:-./service/images}/north:/data:ro
      - ./service/north:/state

  south:
    <<: *site
    volumes:
      - ./service/keys/to-send/south.key:/site.key:ro
      - ${IMAGES:-./service/images}/south:/data:ro
      - ./service/south:/state
